//! The other volumes of a pod. One may be nested in another, and both may die at once.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::mounts::Mounts;

/// Every volume of the driver, with the uid of its pod.
#[derive(Default)]
pub struct Siblings(Mutex<Vec<(String, Weak<Mounts>)>>);

impl Siblings {
    pub fn add(&self, pod_uid: &str, mounts: &Arc<Mounts>) {
        let mut all = self.0.lock();
        all.retain(|(_, each)| each.strong_count() > 0);
        all.push((pod_uid.to_owned(), Arc::downgrade(mounts)));
    }

    pub fn of(&self, pod_uid: &str, own: &Mounts) -> Vec<Arc<Mounts>> {
        let all = self.0.lock();
        let same_pod =
            all.iter().filter(|(uid, each)| uid == pod_uid && !std::ptr::eq(each.as_ptr(), own));
        same_pod.filter_map(|(_, each)| each.upgrade()).collect()
    }
}
