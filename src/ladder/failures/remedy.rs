//! The cure in a row of the table, and the step that it makes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Failure;
use crate::detect::{Diagnosis, Sign};
use crate::ladder::Loss;
use crate::ladder::step::{About, Cure, Effect, Move, Moves, Scope, Step, unless};
use crate::vllm::{Feature, Flags};

#[derive(Clone, Copy, Debug)]
pub struct Remedy {
    pub step: &'static str,
    pub setting: Setting,
    pub gives_up: &'static str,
    pub loss: Loss,
    pub lasts: Lasts,
    pub need: Option<Need>,
    /// Whether more of it is taken when its failure comes back.
    pub has_degrees: bool,
    pub feature: Option<Feature>,
    /// Whether a test shows it on the real vLLM. Otherwise it rests on public reports.
    #[cfg_attr(not(test), expect(dead_code, reason = "a test writes the manual from it"))]
    pub is_shown: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Setting {
    /// Variables with their values, and switches.
    Fixed(&'static [(&'static str, &'static str)], &'static [&'static str]),
    /// The groups of variables that it reads or sets, and how it works them out.
    Computed(&'static [&'static [&'static str]], fn(&Scope, &Diagnosis) -> Result<Move, &'static str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lasts {
    Anywhere,
    OnThisMachine,
    OneBoot,
}

/// What the host must find before a cure can be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    CachedModel,
    EmptyFolder,
    WritableFolder,
}

impl Setting {
    pub(super) fn variables(self) -> Vec<&'static str> {
        match self {
            Self::Fixed(variables, _) => variables.iter().map(|(name, _)| *name).collect(),
            Self::Computed(names, _) => names.concat(),
        }
    }

    fn take(self, scope: &Scope, log: &Diagnosis) -> Result<Move, &'static str> {
        let (variables, switches) = match self {
            Self::Fixed(variables, switches) => (variables, switches),
            Self::Computed(_, compute) => return compute(scope, log),
        };
        let is_contrary = |(name, value): &(&str, &str)| scope.variable(name).is_some_and(|own| own != *value);
        unless(variables.iter().any(is_contrary), "you set its variable")?;
        let variables = variables.iter().filter(|(name, _)| scope.variable(name).is_none());
        let switches = switches.iter().filter(|name| !scope.flags.has(name)).map(|name| Move::switch(name));
        let moves = variables.map(|(name, value)| Move::variable(name, value)).chain(switches);
        moves.reduce(Move::and).ok_or("you have made its setting")
    }
}

/// What a ladder file may say of a cure.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NoLimits {}

#[derive(Debug, Serialize)]
pub struct KnownCure {
    #[serde(skip)]
    pub failure: &'static Failure,
    #[serde(skip)]
    remedy: Remedy,
}

impl KnownCure {
    pub fn named(step: &str) -> Option<Self> {
        let failure = super::cured_by(step)?;
        Some(Self { failure, remedy: failure.remedy? })
    }

    fn take(&self, scope: &Scope, log: &Diagnosis) -> Result<Move, &'static str> {
        self.remedy.feature.map_or(Ok(()), |feature| scope.needs(feature))?;
        let lacks_files = self.remedy.need == Some(Need::CachedModel) && !log.shows(Sign::CachedWhole);
        unless(lacks_files, "the model is not cached whole")?;
        self.remedy.setting.take(scope, log)
    }
}

impl Step for KnownCure {
    fn about(&self) -> About {
        About {
            name: self.remedy.step,
            gives_up: self.remedy.gives_up,
            causes: self.failure.causes,
            flags: if let Setting::Fixed(_, switches) = self.remedy.setting { switches } else { &[] },
            effect: Effect::Unknown,
            loss: self.remedy.loss,
            is_risky: false,
            is_slower: self.remedy.loss == Loss::Capacity,
            ..About::PLAIN
        }
    }

    fn moves(&self, scope: &Scope) -> Moves {
        Ok(vec![self.take(scope, &Diagnosis::default())?])
    }

    fn cure(&self, scope: &Scope, log: &Diagnosis) -> Option<Cure> {
        let setting = self.failure.is_in(log).then(|| self.take(scope, log))?.ok()?;
        Some(Cure { setting, why: self.failure.meaning.into() })
    }

    fn known_failure(&self) -> Option<&'static Failure> {
        Some(self.failure)
    }

    fn is_taken_in(&self, flags: &Flags, env: &BTreeMap<String, String>) -> bool {
        self.remedy.lasts == Lasts::Anywhere
            && match self.remedy.setting {
                Setting::Fixed(variables, switches) => {
                    variables.iter().all(|(name, value)| env.get(*name).is_some_and(|theirs| theirs == value))
                        && switches.iter().all(|name| flags.is_on(name))
                }
                Setting::Computed(names, _) => names.concat().iter().all(|name| env.contains_key(*name)),
            }
    }
}
