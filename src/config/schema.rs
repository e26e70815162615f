//! The ladder file's JSON Schema, made from the same shapes that parse it.

use serde_json::{Map, Value, json};

use super::file::FIELDS;
use super::shape::{Field, Kind, Shape};
use crate::ladder::steps;

pub fn schema() -> Value {
    let mut schema = json!({ "$schema": "https://json-schema.org/draft/2020-12/schema", "title": "vllm-ladder file" });
    schema.as_object_mut().into_iter().for_each(|schema| schema.extend(object(&FIELDS)));
    schema
}

fn object(fields: &[Field]) -> Map<String, Value> {
    let property = |field: &Field| {
        let mut property = of(field.shape);
        property["description"] = field.doc.into();
        if let Some(default) = field.default {
            property["default"] = default.parse().unwrap_or_else(|_| default.into());
        }
        (field.name.to_owned(), property)
    };
    let required: Vec<_> = fields.iter().filter(|field| field.is_required).map(|field| field.name).collect();
    let kind = if required.is_empty() { json!(["object", "null"]) } else { json!("object") };
    let mut object = Map::from_iter([("type".into(), kind), ("additionalProperties".into(), false.into())]);
    object.insert("properties".into(), fields.iter().map(property).collect::<Map<_, _>>().into());
    object.extend((!required.is_empty()).then(|| ("required".into(), required.into())));
    object
}

fn of(shape: Shape) -> Value {
    match shape {
        Shape::Scalar(kind) => scalar(kind),
        Shape::List(item) => json!({ "type": "array", "items": of(*item) }),
        Shape::Map(fields) => object(fields).into(),
        Shape::Variables => json!({ "type": "object", "additionalProperties": scalar(Kind::Word) }),
        Shape::Step => {
            let needs_no_limits = |name: &&str| steps::fields(name).iter().all(|field| !field.is_required);
            let names = steps::ALL.iter().map(|step| step.name);
            let long: Map<_, _> =
                names.clone().map(|name| (name.to_owned(), object(steps::fields(name)).into())).collect();
            json!({ "oneOf": [
                { "enum": names.filter(needs_no_limits).collect::<Vec<_>>() },
                { "type": "object", "minProperties": 1, "maxProperties": 1, "additionalProperties": false, "properties": long },
            ] })
        }
    }
}

fn scalar(kind: Kind) -> Value {
    match kind {
        Kind::Version => json!({ "enum": [1, "1"] }),
        Kind::Count(least, most) => {
            json!({ "type": ["integer", "string"], "minimum": least, "maximum": most, "pattern": "^[0-9][0-9_.]*[kKmMgG]?$" })
        }
        Kind::Positive(most) => {
            json!({ "type": ["number", "string"], "exclusiveMinimum": 0, "maximum": most, "pattern": "^[0-9.]+$" })
        }
        Kind::Duration | Kind::Size => {
            json!({ "type": ["number", "string"], "exclusiveMinimum": 0, "pattern": "^[0-9]" })
        }
        Kind::Switch => json!({ "type": "boolean" }),
        Kind::Word => json!({ "type": ["string", "number", "boolean"] }),
        Kind::Text | Kind::Release | Kind::Flag | Kind::Regex => json!({ "type": "string", "minLength": 1 }),
        Kind::Cause | Kind::TreatableCause => json!({ "enum": kind.choices() }),
    }
}
