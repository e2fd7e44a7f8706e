//! The driver's backend on Kubernetes. It watches the Mounters and this node's mounter pods.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::{ObjectReference, Pod, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::api::Patch;
use kube::runtime::events::{self, EventType, Recorder, Reporter};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::sync::{OnceCell, mpsc, watch};

use super::metrics::Metrics;
use super::text::{plain, shortened};
use crate::driver::{
    Backend, Consumer, Event, MounterService, NAMESPACE, PodObserver, VOLUME_LABEL, serving,
};
use crate::log::OrLog;
use crate::manifest::mounter::{DRIVER, Mounter, MounterSpec};
use crate::mounter::{EventKind, Kill};

const PRIORITY_CLASS: &str = "mountlet-mounter";
const NODE_UID_KEY: &str = "authentication.kubernetes.io/node-uid";
/// How many events can wait to be sent. While the API server is away, further ones are only logged.
const QUEUED_EVENTS: usize = 256;
/// How often a pod is looked up while its volume holds up calls. The driver may watch no pod outside
/// its own namespace.
const DELETION_POLL: Duration = Duration::from_secs(5);

pub struct Cluster {
    client: Client,
    pods: Api<Pod>,
    node_name: String,
    node_uid: OnceCell<String>,
    /// This node's mounter pods, by name. `None` until the first list.
    known: watch::Sender<Option<HashMap<String, Pod>>>,
    /// `None` while their watch may be behind.
    mounters: watch::Sender<Option<HashMap<String, Arc<Mounter>>>>,
    events: mpsc::Sender<(events::Event, ObjectReference)>,
    pub metrics: Arc<Metrics>,
}

impl Cluster {
    /// Prepares a client. It sends no request yet, so that volumes heal while the API server is
    /// away.
    pub async fn connect(node_name: &str) -> Result<Arc<Self>> {
        let client = Client::try_default().await.context(
            "cannot find the Kubernetes API; install the driver with `mountlet driver manifests`",
        )?;
        let (events, queue) = mpsc::channel(QUEUED_EVENTS);
        let reporter =
            Reporter { controller: DRIVER.to_owned(), instance: Some(node_name.to_owned()) };
        tokio::spawn(send_events(Recorder::new(client.clone(), reporter), queue));
        Ok(Arc::new(Self {
            pods: Api::namespaced(client.clone(), NAMESPACE),
            client,
            node_name: node_name.to_owned(),
            node_uid: OnceCell::new(),
            known: watch::Sender::new(None),
            mounters: watch::Sender::new(None),
            events,
            metrics: Arc::new(Metrics::new()),
        }))
    }

    /// Follows the API for as long as it is polled.
    pub async fn follow(&self, driver: &MounterService) {
        tokio::join!(self.follow_pods(driver), self.follow_mounters());
    }

    async fn follow_mounters(&self) {
        let (store, writer) = reflector::store::<Mounter>();
        let changes = watcher(Api::all(self.client.clone()), watcher::Config::default());
        let mut changes = changes.default_backoff().reflect(writer).boxed();
        while let Some(change) = changes.next().await {
            let all = || store.state().into_iter().map(|it| (it.name_any(), it)).collect();
            match change {
                Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {
                    drop(self.mounters.send_replace(None))
                }
                Ok(_) => drop(self.mounters.send_replace(Some(all()))),
                Err(error) => {
                    self.mounters.send_replace(None);
                    tracing::warn!(%error, "cannot watch Mounters");
                }
            }
        }
    }

    async fn follow_pods(&self, driver: &MounterService) {
        let own_node = format!("spec.nodeName={}", self.node_name);
        let selection = watcher::Config::default().fields(&own_node).labels(VOLUME_LABEL);
        let mut changes = watcher(self.pods.clone(), selection).default_backoff().boxed();
        let mut listed = HashMap::new();
        while let Some(change) = changes.next().await {
            match change {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(pod)) => {
                    self.delete_if_orphan(&pod, driver).await;
                    listed.insert(pod.name_any(), pod);
                }
                Ok(watcher::Event::InitDone) => {
                    self.known.send_replace(Some(std::mem::take(&mut listed)));
                }
                Ok(watcher::Event::Apply(pod)) => {
                    self.delete_if_orphan(&pod, driver).await;
                    self.change_known(|known| drop(known.insert(pod.name_any(), pod)));
                }
                Ok(watcher::Event::Delete(pod)) => {
                    self.change_known(|known| drop(known.remove(&pod.name_any())));
                }
                Err(error) => tracing::warn!(%error, "cannot watch pods"),
            }
        }
    }

    fn change_known(&self, change: impl FnOnce(&mut HashMap<String, Pod>)) {
        self.known.send_modify(|known| known.as_mut().map_or((), change));
    }

    /// Deletes a mounter pod that has no volume.
    ///
    /// The kubelet's folder may have been wiped, or a creation may have outlived its driver.
    async fn delete_if_orphan(&self, pod: &Pod, driver: &MounterService) {
        let is_owned = pod.labels().get(VOLUME_LABEL).is_some_and(|id| driver.has_volume(id));
        if !is_owned && pod.metadata.deletion_timestamp.is_none() {
            let name = pod.name_any();
            let error = self.delete_pod(&name).await.err().map(|error| format!("{error:#}"));
            tracing::warn!(pod = name, error, "a mounter pod has no volume");
        }
    }

    /// Returns the node's uid. The driver's token has it, so the driver needs no right to read
    /// nodes.
    async fn node_uid(&self) -> Result<String> {
        let reviews: Api<SelfSubjectReview> = Api::all(self.client.clone());
        let review =
            reviews.create(&Default::default(), &Default::default()).await.map_err(plain)?;
        let uid = review.status.and_then(|it| it.user_info?.extra?.remove(NODE_UID_KEY)?.pop());
        uid.context(
            "the driver's token names no node; it has to run in a pod, on Kubernetes 1.30 or later",
        )
    }
}

impl Backend for Cluster {
    fn is_in_container(&self) -> bool {
        true
    }

    fn mounter<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Mounter>>>> {
        async move {
            let known = self.mounters.borrow().as_ref().and_then(|all| all.get(name).cloned());
            if known.is_some() {
                return Ok(known);
            }
            let mounters: Api<Mounter> = Api::all(self.client.clone());
            Ok(mounters.get_opt(name).await.map_err(plain)?.map(Arc::new))
        }
        .boxed()
    }

    fn changed_mounter<'a>(
        &'a self,
        name: &'a str,
        known: Option<&'a MounterSpec>,
    ) -> BoxFuture<'a, Arc<Mounter>> {
        async move {
            let mut mounters = self.mounters.subscribe();
            loop {
                let now =
                    mounters.borrow_and_update().as_ref().and_then(|all| all.get(name).cloned());
                if let Some(mounter) = now.filter(|it| Some(&it.spec) != known) {
                    return mounter;
                }
                mounters.changed().await.or_debug("watch a Mounter");
            }
        }
        .boxed()
    }

    fn has_tokens(&self) -> bool {
        true
    }

    fn create_pod(&self, mut pod: Pod) -> BoxFuture<'_, Result<()>> {
        async move {
            // `kubectl drain` refuses a pod that has no controller.
            pod.metadata.owner_references = Some(vec![OwnerReference {
                api_version: "v1".to_owned(),
                kind: "Node".to_owned(),
                name: self.node_name.clone(),
                uid: self.node_uid.get_or_try_init(|| self.node_uid()).await?.clone(),
                controller: Some(true),
                ..Default::default()
            }]);
            let spec = pod.spec.get_or_insert_default();
            spec.node_name = Some(self.node_name.clone());
            spec.priority_class_name = Some(PRIORITY_CLASS.to_owned());
            let everything =
                Toleration { operator: Some("Exists".to_owned()), ..Default::default() };
            spec.tolerations = Some(vec![everything]);
            self.known.subscribe().wait_for(Option::is_some).await?;
            let pod = self.pods.create(&Default::default(), &pod).await.map_err(plain)?;
            // The watch may be behind, and a pod that is not known counts as deleted.
            self.change_known(|known| _ = known.entry(pod.name_any()).or_insert(pod));
            Ok(())
        }
        .boxed()
    }

    fn watch_pod<'a>(&'a self, name: &'a str, is_done: PodObserver<'a>) -> BoxFuture<'a, ()> {
        async move {
            let mut known = self.known.subscribe();
            let is_done = |known: &Option<HashMap<String, Pod>>| {
                known.as_ref().is_some_and(|pods| is_done(pods.get(name)))
            };
            known.wait_for(is_done).await.or_debug("watch a pod");
        }
        .boxed()
    }

    fn pods(&self) -> BoxFuture<'_, Vec<Arc<Pod>>> {
        async move {
            let mut known = self.known.subscribe();
            let Ok(known) = known.wait_for(Option::is_some).await else { return Vec::new() };
            known.iter().flat_map(HashMap::values).cloned().map(Arc::new).collect()
        }
        .boxed()
    }

    fn delete_pod<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>> {
        async move {
            match self.pods.delete(name, &Default::default()).await {
                Err(kube::Error::Api(status))
                    if status.code == http::StatusCode::NOT_FOUND.as_u16() =>
                {
                    self.change_known(|known| drop(known.remove(name)));
                    Ok(())
                }
                result => result.map(drop).map_err(plain),
            }
        }
        .boxed()
    }

    fn show_health<'a>(
        &'a self,
        name: &'a str,
        trouble: Option<&'a str>,
    ) -> BoxFuture<'a, Result<()>> {
        async move {
            let patch = Patch::Strategic(json!({"status": {"conditions": [serving(trouble)]}}));
            self.pods.patch_status(name, &Default::default(), &patch).await.map(drop).map_err(plain)
        }
        .boxed()
    }

    fn killed<'a>(&'a self, consumer: &'a Consumer) -> BoxFuture<'a, Kill> {
        async move {
            let pods: Api<Pod> = Api::namespaced(self.client.clone(), &consumer.namespace);
            let mut has_warned = false;
            loop {
                match pods.get_metadata_opt(&consumer.name).await.map_err(plain) {
                    Ok(pod) => {
                        let pod = pod.map(|pod| pod.metadata).filter(|it| is_of(it, consumer));
                        if let Some(kill) = kill_of(pod) {
                            return kill;
                        }
                    }
                    Err(error) if !std::mem::replace(&mut has_warned, true) => {
                        let pod = format!("{}/{}", consumer.namespace, consumer.name);
                        tracing::warn!(
                            pod,
                            "cannot tell whether the pod has been deleted: {error:#}"
                        );
                    }
                    Err(_) => {}
                }
                tokio::time::sleep(DELETION_POLL).await;
            }
        }
        .boxed()
    }

    fn record(&self, event: Event<'_>) {
        self.metrics.count(&event);
        let Event { kind, consumer, mounter, message } = event;
        let pod = format!("{}/{}", consumer.namespace, consumer.name);
        if kind.is_trouble() {
            tracing::warn!(reason = kind.reason(), pod, mounter, "{message}");
        } else {
            tracing::info!(reason = kind.reason(), pod, mounter, "{message}");
        }
        // The kubelet makes an Event of a refusal, and success is not worth a write.
        if matches!(kind, EventKind::Mounted(_) | EventKind::Unmounted | EventKind::Refused) {
            return;
        }
        let event = events::Event {
            type_: if kind.is_trouble() { EventType::Warning } else { EventType::Normal },
            reason: kind.reason().to_owned(),
            note: Some(shortened(&message)),
            action: "Mount".to_owned(),
            secondary: None,
        };
        let regarding = ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some(if consumer.is_pod() { "Pod" } else { "PersistentVolume" }.to_owned()),
            namespace: consumer.is_pod().then(|| consumer.namespace.clone()),
            name: Some(consumer.name.clone()),
            uid: Some(consumer.uid.clone()).filter(|uid| !uid.is_empty()),
            ..Default::default()
        };
        self.events.try_send((event, regarding)).or_debug("queue an Event");
    }
}

/// Tells whether a pod is the consumer, and no later one of its name. The API's mirror of a static
/// pod has a uid of its own.
fn is_of(pod: &ObjectMeta, consumer: &Consumer) -> bool {
    let mirrored = pod.annotations.as_ref().and_then(|all| all.get("kubernetes.io/config.mirror"));
    [pod.uid.as_ref(), mirrored].contains(&Some(&consumer.uid))
}

/// Tells whether a pod has been killed. One that is gone while its volume is not was deleted by force.
fn kill_of(pod: Option<ObjectMeta>) -> Option<Kill> {
    let Some(pod) = pod.filter(|pod| pod.deletion_grace_period_seconds != Some(0)) else {
        return Some(Kill::Forced);
    };
    // The API server sets this to the end of the grace period.
    (pod.deletion_timestamp?.0 <= Timestamp::now()).then_some(Kill::AfterGrace)
}

async fn send_events(
    recorder: Recorder,
    mut queue: mpsc::Receiver<(events::Event, ObjectReference)>,
) {
    while let Some((mut event, regarding)) = queue.recv().await {
        // The recorder folds events of one action into a series, whose note cannot change. So
        // another cause has to be another action.
        if event.type_ == EventType::Warning {
            let words = event.note.iter().flat_map(|note| note.split_whitespace());
            let lasting =
                words.filter(|word| !word.contains(|it: char| it.is_ascii_digit() || it == '/'));
            let mut hash = std::hash::DefaultHasher::new();
            lasting.for_each(|word| std::hash::Hash::hash(word, &mut hash));
            event.action += &format!("-{:04x}", std::hash::Hasher::finish(&hash) as u16);
        }
        if let Err(error) = recorder.publish(&event, &regarding).await {
            let error = plain(error).to_string();
            tracing::warn!(error, "cannot record an Event");
        }
    }
}
