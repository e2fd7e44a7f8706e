//! Which pods of a workload to delete and to make next. Pure, so that any order of events can be
//! tested.

use k8s_openapi::api::apps::v1::RollingUpdateDeployment;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    OneByOne,
    /// For pods that are all alike, and can run beside their replacements.
    Overlapping(Margins),
    AllAtOnce,
    OnDelete,
}

/// How many pods an update may add to those wanted, and how many of those may be unready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Margins {
    surge: usize,
    unavailable: usize,
}

impl Margins {
    /// Rounds as Kubernetes does: the surge up, the other down, and never both to nothing.
    pub fn of(rolling: &RollingUpdateDeployment, replicas: usize) -> Self {
        let hundredths = |bound: &Option<IntOrString>| match bound {
            None => 0,
            Some(IntOrString::Int(count)) => usize::try_from(*count).unwrap_or(0) * 100,
            Some(IntOrString::String(percent)) => {
                percent.trim_end_matches('%').parse().unwrap_or(0) * replicas
            }
        };
        let surge = hundredths(&rolling.max_surge).div_ceil(100);
        let unavailable = hundredths(&rolling.max_unavailable) / 100;
        Self { surge, unavailable: unavailable.max(usize::from(surge == 0)) }
    }
}

/// What a workload wants, in terms that the three kinds share.
pub struct Wanted {
    /// A node's name, an ordinal, or for a Deployment, whose pods are all alike, nothing.
    pub slots: Vec<String>,
    /// Whether a slot is filled only once those before it are ready.
    pub ordered: bool,
    pub update: Update,
    /// The first slots, which keep their pods through an update.
    pub partition: usize,
}

#[derive(Clone, Debug)]
pub struct Present {
    pub slot: String,
    pub current: bool,
    pub ready: bool,
    pub finished: bool,
    pub deleting: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Indices of pods.
    pub delete: Vec<usize>,
    pub create: Vec<String>,
}

pub fn plan(wanted: &Wanted, pods: &[Present]) -> Plan {
    let mut plan = match wanted.update {
        Update::Overlapping(margins) => by_count(wanted.slots.len(), margins, pods),
        _ => by_slot(wanted, pods),
    };
    plan.delete.retain(|&index| !pods[index].deleting);
    plan
}

fn by_count(replicas: usize, margins: Margins, pods: &[Present]) -> Plan {
    let (finished, mut live): (Vec<_>, Vec<_>) =
        (0..pods.len()).filter(|&it| !pods[it].deleting).partition(|&it| pods[it].finished);
    // Pods are taken from the end, so those that serve nobody go first.
    live.sort_by_key(|&index| !pods[index].ready);
    let (mut new, mut old): (Vec<_>, Vec<_>) = live.into_iter().partition(|&it| pods[it].current);
    let surplus = new.split_off(replicas.min(new.len()));
    let ready = new.iter().filter(|&&index| pods[index].ready).count();
    let still_needed = replicas.saturating_sub(margins.unavailable + ready);
    let outdated = old.split_off(still_needed.min(old.len()));
    let room = replicas.min(replicas + margins.surge - old.len()).saturating_sub(new.len());
    Plan { delete: [finished, surplus, outdated].concat(), create: vec![String::new(); room] }
}

fn by_slot(wanted: &Wanted, pods: &[Present]) -> Plan {
    let mut plan = Plan::default();
    let mut surplus: Vec<usize> = (0..pods.len()).collect();
    surplus.sort_by_key(|&index| (pods[index].deleting, !pods[index].current, !pods[index].ready));
    let mut outdated = Vec::new();
    // Whether every slot so far holds a ready pod, and whether every replacement is ready.
    let (mut all_ready, mut settled) = (true, !pods.iter().any(|pod| pod.deleting));
    for (position, slot) in wanted.slots.iter().enumerate() {
        let Some(index) = surplus.iter().position(|&index| pods[index].slot == *slot) else {
            if all_ready || !wanted.ordered {
                plan.create.push(slot.clone());
            }
            all_ready = false;
            settled = false;
            continue;
        };
        let index = surplus.remove(index);
        let pod = &pods[index];
        all_ready &= pod.ready && !pod.deleting;
        settled &= pod.ready || !pod.current;
        if pod.finished {
            plan.delete.push(index);
        } else if !pod.current && wanted.update != Update::OnDelete && position >= wanted.partition
        {
            outdated.push(index);
        }
    }
    if wanted.update == Update::AllAtOnce {
        plan.delete.extend(outdated);
        if pods.iter().any(|pod| !pod.current) {
            plan.create.clear();
        }
    } else {
        // A pod that is not ready serves nobody, so it need not wait its turn.
        let (serving, idle): (Vec<_>, Vec<_>) =
            outdated.into_iter().partition(|&index| pods[index].ready);
        plan.delete.extend(serving.last().filter(|_| settled && idle.is_empty()));
        plan.delete.extend(idle);
    }
    plan.delete.extend(surplus);
    plan
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_pod() -> impl Strategy<Value = Present> {
        (0..5u8, any::<[bool; 4]>()).prop_map(|(slot, [current, ready, finished, deleting])| {
            Present {
                slot: slot.to_string(),
                current,
                ready: ready && !finished,
                finished,
                deleting,
            }
        })
    }

    /// Carries out a plan. Pods that were going are gone, and those that were starting are ready.
    fn step(wanted: &Wanted, pods: &mut Vec<Present>) -> Plan {
        let plan = plan(wanted, pods);
        let was_going: Vec<bool> = pods.iter().map(|pod| pod.deleting).collect();
        plan.delete.iter().for_each(|&index| pods[index].deleting = true);
        let mut was_going = was_going.into_iter();
        pods.retain(|_| was_going.next() == Some(false));
        pods.iter_mut().for_each(|pod| pod.ready = !pod.finished);
        let new = |slot: &String| Present {
            slot: slot.clone(),
            current: true,
            ready: false,
            finished: false,
            deleting: false,
        };
        pods.extend(plan.create.iter().map(new));
        plan
    }

    fn replicas_of(count: usize, update: Update) -> Wanted {
        Wanted { slots: vec![String::new(); count], ordered: false, update, partition: 0 }
    }

    fn margins(surge: IntOrString, unavailable: IntOrString, replicas: usize) -> Margins {
        let (max_surge, max_unavailable) = (Some(surge), Some(unavailable));
        Margins::of(&RollingUpdateDeployment { max_surge, max_unavailable }, replicas)
    }

    #[test]
    fn percentages_round_towards_more_pods() {
        let percent = |number: u8| IntOrString::String(format!("{number}%"));
        for (given, replicas, expected) in
            [((25, 25), 1, (1, 0)), ((25, 25), 10, (3, 2)), ((0, 25), 2, (0, 1))]
        {
            let Margins { surge, unavailable } =
                margins(percent(given.0), percent(given.1), replicas);
            assert_eq!((surge, unavailable), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_start_ends_with_one_current_pod_in_each_slot(
            mut pods in prop::collection::vec(any_pod(), 0..7),
            (count, ordered, at_once) in (0..4u8, any::<bool>(), any::<bool>()),
        ) {
            let update = if at_once { Update::AllAtOnce } else { Update::OneByOne };
            let slots: Vec<String> = (0..count).map(|slot| slot.to_string()).collect();
            let wanted = Wanted { slots: slots.clone(), ordered, update, partition: 0 };
            (0..40).for_each(|_| drop(step(&wanted, &mut pods)));
            prop_assert_eq!(step(&wanted, &mut pods), Plan::default());
            prop_assert!(pods.iter().all(|pod| pod.current && pod.ready && !pod.deleting));
            let mut filled: Vec<String> = pods.into_iter().map(|pod| pod.slot).collect();
            filled.sort();
            prop_assert_eq!(filled, slots);
        }

        #[test]
        fn an_overlapping_update_ends_and_keeps_its_margins(
            mut pods in prop::collection::vec(any_pod(), 0..9),
            (replicas, surge, unavailable) in (0..6usize, 0..3, 0..3),
        ) {
            let margins = margins(IntOrString::Int(surge), IntOrString::Int(unavailable), replicas);
            let wanted = replicas_of(replicas, Update::Overlapping(margins));
            for _ in 0..40 {
                let Plan { delete, create } = plan(&wanted, &pods);
                let serves = |pod: &Present| pod.ready && !pod.deleting;
                let serving = pods.iter().filter(|pod| serves(pod)).count();
                let lost = delete.iter().filter(|&&index| serves(&pods[index])).count();
                let least = replicas.saturating_sub(margins.unavailable);
                prop_assert!(serving - lost >= least.min(serving));
                let kept = pods.iter().filter(|pod| !pod.deleting).count() - delete.len();
                prop_assert!(kept + create.len() <= kept.max(replicas + margins.surge));
                step(&wanted, &mut pods);
            }
            prop_assert_eq!(pods.len(), replicas);
            prop_assert!(pods.iter().all(|pod| pod.current && pod.ready && !pod.deleting));
        }
    }

    #[test]
    fn a_rolling_update_takes_one_pod_away_at_a_time() {
        let old = Present {
            slot: String::new(),
            current: false,
            ready: true,
            finished: false,
            deleting: false,
        };
        let wanted = replicas_of(3, Update::OneByOne);
        let mut pods = vec![old; 3];
        for _ in 0..20 {
            step(&wanted, &mut pods);
            assert!(pods.iter().filter(|pod| pod.ready && !pod.deleting).count() >= 2);
        }
        assert!(pods.iter().all(|pod| pod.current));
    }
}
