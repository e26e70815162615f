//! Every `--ladder-*` option. Each is also a `VLLM_LADDER_*` variable and, where that makes sense, a file key.

use super::shape::{Field, Kind, Shape};

pub const OPTION_PREFIX: &str = "--ladder-";
pub const VARIABLE_PREFIX: &str = "VLLM_LADDER_";

#[derive(Clone, Copy, Debug)]
pub struct LadderOption {
    pub field: Field,
    /// Empty for a switch.
    pub value_name: &'static str,
    pub in_file: bool,
    /// The commands that take it.
    pub commands: &'static [&'static str],
}

impl LadderOption {
    pub fn long(&self) -> String {
        format!("ladder-{}", self.field.name.replace('_', "-"))
    }

    pub fn variable(&self) -> String {
        format!("{VARIABLE_PREFIX}{}", self.field.name.to_uppercase())
    }

    pub fn is_list(&self) -> bool {
        matches!(self.field.shape, Shape::List(_))
    }

    pub fn kind(&self) -> Kind {
        match self.field.shape {
            Shape::Scalar(kind) | Shape::List(&Shape::Scalar(kind)) => kind,
            _ => Kind::Text,
        }
    }

    const fn not_in_file(self) -> Self {
        Self { in_file: false, ..self }
    }

    const fn of(self, commands: &'static [&'static str]) -> Self {
        Self { commands, ..self }
    }
}

const fn option(value_name: &'static str, field: Field) -> LadderOption {
    LadderOption { field, value_name, in_file: true, commands: &["serve", "find", "plan"] }
}

const WITH_DIAGNOSE: &[&str] = &["serve", "find", "plan", "diagnose"];
const WITH_RECORDS: &[&str] = &["serve", "find", "plan", "show", "forget"];
const EVERYWHERE: &[&str] = &["serve", "find", "plan", "diagnose", "show", "forget"];

#[rustfmt::skip]
pub const OPTIONS: &[LadderOption] = &[
    option("FILE", Field::scalar("config", Kind::Text, "Ladder file, or the name of a built-in preset").or("default")).not_in_file().of(EVERYWHERE),
    option("COMMAND", Field::scalar("vllm", Kind::Text, "What to run in place of `vllm`, split as a shell would")),
    option("N", Field::scalar("min_context", Kind::Count(1, 1 << 32), "Never cut the context below this many tokens").or("4096")).of(WITH_DIAGNOSE),
    option("N", Field::scalar("min_concurrency", Kind::Positive(4096.0), "When the context is cut, leave cache for this many full-length requests").or("1")).of(WITH_DIAGNOSE),
    option("FLAG", Field::new("keep", Shape::List(&Shape::Scalar(Kind::Flag)), "Never change this vLLM flag, such as `max-model-len`; repeatable")).of(WITH_DIAGNOSE),
    option("N", Field::scalar("max_launches", Kind::Count(1, 1000), "Launches allowed for one boot").or("10")),
    option("DIR", Field::scalar("state_dir", Kind::Text, "Folder for remembered flag sets and logs of failed launches")).of(WITH_RECORDS),
    option("", Field::scalar("fresh", Kind::Switch, "Ignore what is remembered")),
    option("FILE", Field::scalar("from", Kind::Text, "Start from a `json` export")),
    option("FILE", Field::scalar("events", Kind::Text, "Append one JSON object per event to this file")),
    option("FILE", Field::scalar("metrics", Kind::Text, "Keep this Prometheus text file current")),
    option("FILE", Field::scalar("termination_log", Kind::Text, "Write the verdict to this file if it exists").or("/dev/termination-log")),
    option("TIME", Field::scalar("stall_timeout", Kind::Duration, "End a launch that shows no output, CPU use or I/O for this long").or("10m")),
    option("TIME", Field::scalar("spin_timeout", Kind::Duration, "End a launch that shows nothing but CPU use for this long").or("30m")),
    option("TIME", Field::scalar("stop_timeout", Kind::Duration, "Time that vLLM gets to stop, on top of its `--shutdown-timeout`").or("8s")),
    option("N", Field::scalar("runtime_relaunches", Kind::Count(0, 100), "Relaunches in 24 hours after running out of memory while serving; 0 for never").or("2")),
    option("TIME", Field::scalar("runtime_backoff", Kind::Duration, "Pause before the first such relaunch; it doubles with each").or("2s")),
    option("SIZE", Field::scalar("host_memory", Kind::Size, "Free host RAM to assume for CPU offload, in place of what the host shows")).of(WITH_DIAGNOSE),
    option("NAME", Field::scalar("gpu", Kind::Text, "Card to assume, such as `L40S` or `rtx 4090`")).not_in_file().of(&["plan"]),
    option("VERSION", Field::scalar("release", Kind::Release, "vLLM release to assume, such as `0.35.0`")).not_in_file().of(&["plan"]),
    option("SIZE", Field::scalar("gpu_memory", Kind::Size, "Memory of each GPU to assume, such as `24GiB`")).not_in_file().of(&["plan"]),
    option("N", Field::scalar("gpus", Kind::Count(1, 4096), "Number of GPUs to assume")).not_in_file().of(&["plan"]),
];
