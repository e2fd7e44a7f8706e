//! Makes `crd.yaml`, the CustomResourceDefinition of `Mounter`, from its Rust type.
//!
//! Only a test does this, as schemas for all of Kubernetes's types are slow to compile.

use k8s_openapi::Resource;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::manifest::mounter::{Mounter, MounterSpec, MounterStatus, RESERVED_NAMES};

#[test]
fn the_definition_is_that_of_the_type() {
    let made = serde_saphyr::to_string(&definition()).unwrap();
    if std::env::var_os("UPDATE_CRD").is_some() {
        return std::fs::write(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cluster/crd.yaml"), made)
            .unwrap();
    }
    assert!(made == super::install::DEFINITION, "run: UPDATE_CRD=1 cargo test --lib cluster::crd");
}

fn definition() -> Value {
    let column = |name, kind, path| json!({"name": name, "type": kind, "jsonPath": path});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{}", Mounter::URL_PATH_SEGMENT, Mounter::GROUP)},
        "spec": {
            "group": Mounter::GROUP,
            "scope": "Cluster",
            "names": {"kind": Mounter::KIND, "plural": Mounter::URL_PATH_SEGMENT, "singular": "mounter"},
            "versions": [{
                "name": Mounter::VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    column("Mode", "string", ".spec.mode"),
                    column("Image", "string", ".spec.image"),
                    column("Namespaces", "string", ".spec.namespaces"),
                    column("Valid", "boolean", ".status.valid"),
                    column("Volumes", "integer", ".status.volumes"),
                    column("Age", "date", ".metadata.creationTimestamp"),
                ],
                "schema": {"openAPIV3Schema": {
                    "type": "object",
                    "required": ["spec"],
                    "properties": {"spec": spec_schema(), "status": schema_of::<MounterStatus>()},
                }},
            }],
        },
    })
}

fn schema_of<T: schemars::JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    tidy(&mut schema, 0);
    schema
}

fn spec_schema() -> Value {
    let mut spec = schema_of::<MounterSpec>();
    spec["properties"]["mode"]["default"] = "FUSE".into();
    spec["x-kubernetes-validations"] = json!([{
        "rule": "self.mode != 'FUSE' || !has(self.runAsUser) || self.runAsUser != 0",
        "fieldPath": ".runAsUser",
        "message": "must not be 0 in mode FUSE",
    }, {
        "rule": "self.mode == 'FUSE' || !has(self.healing) || self.healing != 'Transparent'",
        "fieldPath": ".healing",
        "message": "a privileged utility cannot have a relay; use mode: FUSE, or healing: Remount",
    }, {
        "rule": "!has(self.writesStoredBy) || has(self.healing) && self.healing == 'Transparent'",
        "fieldPath": ".writesStoredBy",
        "message": "has no effect; set healing: Transparent, or remove it",
    }]);
    spec["properties"]["parameters"]["items"]["properties"]["name"]["not"] =
        json!({"enum": RESERVED_NAMES});
    spec
}

/// Makes a schema structural. Kubernetes' own types lose their descriptions, which `kubectl apply`
/// could not hold in its annotation.
fn tidy(schema: &mut Value, depth: usize) {
    let is_quantity =
        schema["description"].as_str().is_some_and(|it| it.starts_with("Quantity is"));
    let is_number_or_text = is_quantity || schema["x-kubernetes-int-or-string"] == true;
    if is_number_or_text {
        *schema = json!({"x-kubernetes-int-or-string": true});
    }
    let is_own = depth <= 1 || schema.get("minLength").is_some() || schema.get("pattern").is_some();
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    schema.retain(|key, _| {
        !matches!(key.as_str(), "title" | "default" | "nullable")
            && (is_own || key != "description")
    });
    for (key, inner) in schema {
        match (key.as_str(), inner) {
            ("items" | "additionalProperties", inner) => tidy(inner, depth + 1),
            ("properties", Value::Object(all)) => {
                all.values_mut().for_each(|it| tidy(it, depth + 1))
            }
            _ => {}
        }
    }
}
