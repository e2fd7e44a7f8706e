//! Requests to the API server that may be repeated, and their errors.

use std::fmt::Debug;

use anyhow::{Error, Result};
use http::StatusCode;
use kube::api::{DeleteParams, Patch, Preconditions};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use crate::cluster::text::plain;

/// A kind that can be read, written and cached.
pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + 'static
{
}

/// The error of a write that was based on an old version of its object. It needs no report, as the
/// next step sees the new version.
#[derive(Debug)]
pub struct Outdated;

impl std::fmt::Display for Outdated {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the object has changed")
    }
}

impl std::error::Error for Outdated {}

/// Creates an object. Returns false if there already is one of its name.
pub async fn create<K: Object>(api: &Api<K>, object: &K) -> Result<bool> {
    match api.create(&Default::default(), object).await {
        Err(error) if has_code(&error, StatusCode::CONFLICT) => Ok(false),
        result => result.map(|_| true).map_err(plain),
    }
}

/// Deletes this version of an object, unless it is already on its way.
pub async fn delete<K: Object>(api: &Api<K>, object: &K) -> Result<()> {
    if is_terminating(object) {
        return Ok(());
    }
    let preconditions =
        Preconditions { uid: object.uid(), resource_version: object.resource_version() };
    let params = DeleteParams { preconditions: Some(preconditions), ..Default::default() };
    match api.delete(&object.name_any(), &params).await {
        Err(error) if has_code(&error, StatusCode::NOT_FOUND) => Ok(()),
        result => result.map(drop).map_err(of_write),
    }
}

/// Merges `changes` into this version of an object.
pub async fn patch<K: Object>(api: &Api<K>, object: &K, changes: Value) -> Result<()> {
    let patch = for_version(object, changes);
    api.patch(&object.name_any(), &Default::default(), &patch).await.map(drop).map_err(of_write)
}

/// As [`patch`], for the status.
pub async fn patch_status<K: Object>(api: &Api<K>, object: &K, changes: Value) -> Result<()> {
    let patch = for_version(object, changes);
    let result = api.patch_status(&object.name_any(), &Default::default(), &patch).await;
    result.map(drop).map_err(of_write)
}

fn for_version(object: &impl Object, mut changes: Value) -> Patch<Value> {
    changes["metadata"]["resourceVersion"] = object.resource_version().into();
    Patch::Merge(changes)
}

pub fn is_terminating(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

fn has_code(error: &kube::Error, code: StatusCode) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code.as_u16())
}

fn of_write(error: kube::Error) -> Error {
    if has_code(&error, StatusCode::CONFLICT) || has_code(&error, StatusCode::NOT_FOUND) {
        return plain(error).context(Outdated);
    }
    plain(error)
}
