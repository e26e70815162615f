//! A launch as the ladder has decided it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::failures::{self, Lasts, Remedy};
use crate::detect::{Cause, Diagnosis};
use crate::shell;
use crate::vllm::{Command, Flags, secrets};

/// What a step costs the server, from the least to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    /// It only keeps to the user's own budget or target.
    AskedFor,
    Nothing,
    /// Context, concurrency, a little accuracy or a little speed.
    #[default]
    Capacity,
    /// Without graphs, one request keeps from an eighth to two thirds of its speed.
    Speed,
    /// Weights in the host's RAM leave from a thirtieth to a third of it.
    MuchSpeed,
}

/// One step in force: what it sets, why, and at what price. Records and exports store these fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub step: String,
    pub args: Vec<String>,
    /// A cure that unsets a variable has it here with an empty value.
    pub env: BTreeMap<String, String>,
    /// The value that it replaces, where there was one.
    pub was: Option<String>,
    pub gives_up: String,
    pub cause: Cause,
    pub evidence: String,
    /// The figures that called for it. Records of earlier releases lack this and the fields below.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub why: String,
    /// What it gives up in figures, where that can be said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price: Option<String>,
    #[serde(default)]
    pub loss: Loss,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub command: Command,
    pub changes: Vec<Change>,
}

/// A launch that has ended, as a saved climb stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PastLaunch {
    pub changes: Vec<Change>,
    pub log: Diagnosis,
}

impl Attempt {
    /// The variables that we add.
    pub fn env(&self) -> BTreeMap<String, String> {
        self.changes.iter().flat_map(Change::variables).collect()
    }

    /// The variables that we take away.
    pub fn unset(&self) -> Vec<String> {
        self.changes.iter().flat_map(Change::unset).collect()
    }
}

impl Change {
    pub fn is_sacrifice(&self) -> bool {
        self.loss > Loss::Nothing
    }

    pub fn is_asked_for(&self) -> bool {
        self.loss == Loss::AskedFor
    }

    pub fn flags(&self) -> Flags {
        Flags::parse(&self.args)
    }

    /// The variables that it sets.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let (mut env, unset) = (self.env.clone(), self.unset());
        env.retain(|name, _| !unset.contains(name));
        env
    }

    pub fn unset(&self) -> Vec<String> {
        let emptied = self.env.iter().filter(|(_, value)| value.is_empty() && self.remedy().is_some());
        emptied.map(|(name, _)| name.clone()).collect()
    }

    /// Whether it cures a passing failure, and so belongs in no record or export.
    pub fn is_for_one_boot(&self) -> bool {
        self.remedy().is_some_and(|remedy| remedy.lasts == Lasts::OneBoot)
    }

    /// Whether it names folders of this machine.
    pub fn is_local(&self) -> bool {
        self.remedy().is_some_and(|remedy| remedy.lasts == Lasts::OnThisMachine)
    }

    /// Whether it is a cure that would replace one of the user's variables, as a recorded one can.
    pub fn overrides(&self, variables: &BTreeMap<String, String>) -> bool {
        self.remedy().is_some() && self.env.keys().any(|name| variables.contains_key(name))
    }

    fn remedy(&self) -> Option<&'static Remedy> {
        failures::cured_by(&self.step)?.remedy.as_ref()
    }

    /// The flags and variables as one would type them, without secrets.
    pub fn setting(&self) -> String {
        let change = self.without_secrets();
        let unset = change.unset().into_iter().map(|name| format!("env -u {name}"));
        let variables = change.variables().into_iter().map(|(name, value)| format!("{name}={}", shell::quote(&value)));
        unset.chain(variables).chain(change.args.iter().map(|word| shell::quote(word))).collect::<Vec<_>>().join(" ")
    }

    /// A custom step can carry a key like any other part of the command.
    pub fn without_secrets(&self) -> Self {
        let hide = |(name, value): (&String, &String)| {
            (name.clone(), if secrets::is_secret(name, value) { secrets::reference(name) } else { value.clone() })
        };
        let args = secrets::with_references(&Command::new(&self.args)).0;
        // The value that a secret replaces is one too.
        let was = self.was.clone().filter(|_| args == self.args);
        Self { args, was, env: self.env.iter().map(hide).collect(), ..self.clone() }
    }
}
