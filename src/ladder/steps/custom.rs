use crate::config::Values;
use crate::config::shape::{Field, Kind, Shape};
use crate::ladder::step::{Effect, Move, Scope, Step};

pub static STEP: Step = Step {
    name: "custom",
    gives_up: "what your ladder file intends",
    limits: &[
        Field::scalar("name", Kind::Text, "What to call this step").required(),
        Field::new("args", Shape::List(&Shape::Scalar(Kind::Word)), "vLLM arguments, one word an item"),
        Field::new("env", Shape::Variables, "Environment variables"),
        super::CAUSES.required(),
        Field::scalar("gives_up", Kind::Text, "Its price, for the summary"),
    ],
    effect: Effect::Unknown,
    moves,
    check,
    ..Step::PLAIN
};

fn moves(scope: &Scope) -> Vec<Move> {
    let taken = Move { args: scope.limits.list("args").unwrap_or_default(), env: scope.limits.variables("env") };
    if taken.is_in(scope.flags) { vec![] } else { vec![taken] }
}

fn check(limits: &Values) -> Result<(), String> {
    let args = limits.list("args").unwrap_or_default();
    let has_value_inside =
        |word: &&String| word.starts_with('-') && word.split('=').next().is_some_and(|name| name.contains(' '));
    match (args.first(), args.iter().find(has_value_inside)) {
        (None, _) if limits.variables("env").is_empty() => {
            Err("this step changes nothing; give it `args` or `env`".into())
        }
        (Some(first), _) if !first.starts_with('-') => Err(format!("`args` must begin with a flag, not `{first}`")),
        (_, Some(word)) => Err(format!("`{word}` is two words; make the value its own item")),
        _ if limits.text("name").and_then(super::named).is_some() => {
            Err("a built-in step has this name; choose another".into())
        }
        _ => Ok(()),
    }
}
