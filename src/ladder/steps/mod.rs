//! One file per step. To add one, write its file and add its name below.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::step::Step;
use crate::config::shape::{Field, Kind, Shape};

macro_rules! steps {
    ($($name:ident,)*) => {
        $(pub mod $name;)*
        pub static ALL: &[&Step] = &[$(&$name::STEP),*];
    };
}

steps! {
    wait,
    defragment,
    lower_share,
    cap_context,
    raise_share,
    fp8_cache,
    fewer_seqs,
    smaller_batches,
    fewer_graphs,
    limit_media,
    eager,
    cpu_offload,
    tensor_parallel,
    quantize,
    text_only,
    other_model,
    custom,
}

pub const CAUSES: Field =
    Field::new("causes", Shape::List(&Shape::Scalar(Kind::TreatableCause)), "The failures that this step treats");

pub fn named(name: &str) -> Option<&'static Step> {
    ALL.iter().copied().find(|step| step.name == name)
}

/// The keys that a ladder file may give a step.
pub fn fields(name: &str) -> &'static [Field] {
    static FIELDS: LazyLock<HashMap<&str, Vec<Field>>> = LazyLock::new(|| {
        let with_causes = |step: &Step| {
            let common = (!step.limits.iter().any(|field| field.name == CAUSES.name)).then_some(CAUSES);
            step.limits.iter().copied().chain(common).collect()
        };
        ALL.iter().map(|step| (step.name, with_causes(step))).collect()
    });
    FIELDS.get(name).map_or(&[], Vec::as_slice)
}
