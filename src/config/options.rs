//! Every `--ladder-*` option. Each is also a `VLLM_LADDER_*` variable and, unless it is skipped, a key of the file.

use schemars::JsonSchema;
use serde::Deserialize;

use super::patterns::Patterns;
use super::step_list::StepList;
use super::values::{FlagNames, LogLevel, Proof, StepNames, Version};
use crate::memory::{Budget, Target};
use crate::scalar::{self, Count, Gib, Positive, Scalar, Seconds, Switch, Text};
use crate::vllm::Release;

pub const OPTION_PREFIX: &str = "--ladder-";
pub const VARIABLE_PREFIX: &str = "VLLM_LADDER_";

#[derive(Clone, Copy, Debug)]
pub struct LadderOption {
    pub name: &'static str,
    pub doc: &'static str,
    pub default: Option<&'static str>,
    /// Empty for a switch.
    pub value_name: &'static str,
    /// The commands that take it.
    pub commands: &'static [&'static str],
    pub set: fn(&mut Given, &str) -> Result<(), String>,
}

impl LadderOption {
    pub fn long(&self) -> String {
        format!("ladder-{}", self.name.replace('_', "-"))
    }

    pub fn variable(&self) -> String {
        format!("{VARIABLE_PREFIX}{}", self.name.to_uppercase())
    }

    /// Whether it may be repeated, and its sources add up.
    pub fn is_list(&self) -> bool {
        ["FLAG", "STEP"].contains(&self.value_name)
    }
}

/// Makes the struct that holds the options' values, and the table that describes them.
macro_rules! options {
    ($(#[doc = $doc:literal] $(#[serde($skip:ident)])? $name:ident: $kind:ty $(= $default:literal)?, $value_name:literal, $commands:expr;)*) => {
        /// A ladder for vllm-ladder. Every key is optional.
        #[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        #[schemars(title = "vllm-ladder file")]
        pub struct Given {
            /// The version of this format
            #[serde(deserialize_with = "scalar::given")]
            pub version: Option<Version>,
            /// The steps, cheapest sacrifice first; replaces the default list
            #[serde(deserialize_with = "scalar::given")]
            pub steps: Option<StepList>,
            /// Messages to try before the built-in ones
            pub patterns: Patterns,
            $(
                #[doc = $doc]
                #[serde($($skip,)? deserialize_with = "scalar::given")]
                $(#[schemars(extend("default" = $default))])?
                pub $name: Option<$kind>,
            )*
        }

        pub const OPTIONS: &[LadderOption] = &[$(LadderOption {
            name: stringify!($name),
            doc: $doc.trim_ascii(),
            default: [$(Some($default),)? None][0],
            value_name: $value_name,
            commands: $commands,
            set: |given, text| <$kind as Scalar>::parse(text).map(|value| given.$name = Some(value)),
        }),*];

        impl Given {
            /// `stronger` wins, except that the lists of all sources add up.
            pub fn under(mut self, mut stronger: Self) -> Self {
                stronger.keep.get_or_insert_default().0.extend(self.keep.take().unwrap_or_default().0);
                let (skip, allow) = (stronger.skip.unwrap_or_default(), stronger.allow.unwrap_or_default());
                let (skipped, allowed) = (skip.set(), allow.set());
                stronger.skip = Some(skip.over(self.skip.take().unwrap_or_default(), &allowed));
                stronger.allow = Some(allow.over(self.allow.take().unwrap_or_default(), &skipped));
                $(self.$name = stronger.$name.or(self.$name);)*
                self
            }
        }
    };
}

pub const LAUNCHING: &[&str] = &["serve", "find", "plan"];
const WITH_DIAGNOSE: &[&str] = &["serve", "find", "plan", "diagnose"];
const ADVISING: &[&str] = &["plan", "diagnose"];
const WITH_RECORDS: &[&str] = &["serve", "find", "plan", "show", "status", "forget"];
const EVERYWHERE: &[&str] = &["serve", "find", "plan", "diagnose", "show", "status", "forget"];

options! {
    /// Ladder file, or the name of a built-in preset
    #[serde(skip)] config: Text = "default", "FILE", EVERYWHERE;
    /// Leave these steps out of the ladder; repeatable
    skip: StepNames, "STEP", WITH_DIAGNOSE;
    /// Add these steps to the ladder, each at its usual place; repeatable
    allow: StepNames, "STEP", WITH_DIAGNOSE;
    /// What to run in place of `vllm`, split as a shell would
    vllm: Text, "COMMAND", LAUNCHING;
    /// Hold N requests of L tokens at once, as in `8x32K`, or do not serve
    target: Target, "NxL", WITH_DIAGNOSE;
    /// The most that this server may take of each card: a size, a percentage, or `needed`
    budget: Budget, "BUDGET", LAUNCHING;
    /// What a launch must pass before it counts: `none`, `answer` or `load`
    prove: Proof, "PROOF", LAUNCHING;
    /// Wait this long for a neighbour to leave, before giving anything up for it
    wait_for_card: Seconds<0> = "0", "TIME", LAUNCHING;
    /// Never cut the context below this many tokens
    min_context: Count<1, { 1 << 32 }> = "4096", "N", WITH_DIAGNOSE;
    /// When the context is cut, leave cache for this many full-length requests
    min_concurrency: Positive<4096> = "1", "N", WITH_DIAGNOSE;
    /// Take no plan whose offload bounds one request to fewer tokens a second
    min_speed: Positive<100_000>, "N", WITH_DIAGNOSE;
    /// Never change this vLLM flag, such as `max-model-len`; repeatable
    keep: FlagNames, "FLAG", WITH_DIAGNOSE;
    /// Launches allowed for one boot
    max_launches: Count<1, 1000> = "10", "N", LAUNCHING;
    /// Folder for remembered flag sets and logs of failed launches
    state_dir: Text, "DIR", WITH_RECORDS;
    /// Ignore what is remembered
    fresh: Switch, "", LAUNCHING;
    /// Start from a `json` export
    from: Text, "FILE", LAUNCHING;
    /// Append one JSON object per event to this file
    events: Text, "FILE", LAUNCHING;
    /// Keep this Prometheus text file current
    metrics: Text, "FILE", LAUNCHING;
    /// Answer `GET /live`, `/ready`, `/status` and `/metrics` at this address
    listen: Text, "HOST:PORT", LAUNCHING;
    /// Write the verdict to this file if it exists
    termination_log: Text = "/dev/termination-log", "FILE", LAUNCHING;
    /// End a launch that shows no output, CPU use or I/O for this long
    stall_timeout: Seconds = "10m", "TIME", LAUNCHING;
    /// End a launch that shows nothing but CPU use for this long
    spin_timeout: Seconds = "30m", "TIME", LAUNCHING;
    /// Relaunch a server that can serve nobody for this long; 0 for never
    hang_timeout: Seconds<0> = "5m", "TIME", LAUNCHING;
    /// Time that vLLM gets to stop, on top of its `--shutdown-timeout`
    stop_timeout: Seconds = "8s", "TIME", LAUNCHING;
    /// Relaunches in 24 hours after a hang or an OOM while serving; 0 for never
    runtime_relaunches: Count<0, 100> = "2", "N", LAUNCHING;
    /// Pause before the first such relaunch; it doubles with each
    runtime_backoff: Seconds = "2s", "TIME", LAUNCHING;
    /// Free host RAM to assume for CPU offload, in place of what the host shows
    host_memory: Gib, "SIZE", WITH_DIAGNOSE;
    /// `debug` traces readings, probes and decisions on standard error
    log: LogLevel = "info", "LEVEL", WITH_DIAGNOSE;
    /// Also print the ledger, the stages, and why each step was passed over
    #[serde(skip)] explain: Switch, "", ADVISING;
    /// Exit with 69 if it does not fit, and with 2 if vLLM would refuse the command
    #[serde(skip)] check: Switch, "", &["plan"];
    /// Card to assume, such as `L40S` or `rtx 4090`; `plan` compares several, as in `L4,L40S,H100`
    #[serde(skip)] gpu: Text, "NAME", ADVISING;
    /// vLLM release to assume, such as `0.36.0`
    #[serde(skip)] release: Release, "VERSION", ADVISING;
    /// Memory of each GPU to assume, such as `24GiB`
    #[serde(skip)] gpu_memory: Gib, "SIZE", ADVISING;
    /// Number of GPUs to assume
    #[serde(skip)] gpus: Count<1, 4096>, "N", ADVISING;
}

impl Given {
    pub fn defaults() -> Self {
        let mut given = Self::default();
        for option in OPTIONS {
            option.default.into_iter().for_each(|text| (option.set)(&mut given, text).expect("the defaults are valid"));
        }
        given
    }

    /// The values that name a file or a folder.
    pub fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        let paths =
            [&mut self.state_dir, &mut self.from, &mut self.events, &mut self.metrics, &mut self.termination_log];
        paths.into_iter().flatten().map(|path| &mut path.0)
    }
}
