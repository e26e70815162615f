//! The command line as clap knows it, from which help, completions and the man page are made.

use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint, value_parser};

use crate::config::options::{LadderOption, OPTIONS};
use crate::config::presets;
use crate::report::export::Format;

pub const FORMAT: &str = "ladder-format";
pub const AND: &str = "ladder-and";

const EXAMPLES: &str = "Examples:
  vllm-ladder serve Qwen/Qwen3-8B --port 8000
  vllm-ladder plan Qwen/Qwen3-8B --ladder-gpu-memory 24GiB
  vllm-ladder find Qwen/Qwen3-8B --ladder-format systemd > vllm.service
  journalctl -u vllm | vllm-ladder diagnose";

const SERVE_NOTES: &str =
    "Options that begin `--ladder-` are ours, wherever they stand. Everything else goes to `vllm serve` \
unchanged; for vLLM's own options run `vllm serve --help`, or `vllm-ladder serve --help=all`.
An option outranks its variable, which outranks the ladder file.
`vllm-ladder PYTHON -m vllm.entrypoints.openai.api_server ARGS` does the same for that command.

Examples:
  vllm-ladder serve Qwen/Qwen3-8B --port 8000
  vllm-ladder serve Qwen/Qwen3-8B --ladder-min-context 16K --ladder-skip cpu_offload
  vllm-ladder serve Qwen/Qwen3-8B --ladder-config keep-speed

Exit codes:
  0    stopped on request
  2    bad options or ladder file
  69   it does not fit; restarting will not help
  70   the server died or hung
  75   the port, the GPU or host memory is taken; restarting later may help
  127  no vLLM found
  Any other failure at start-up ends with vLLM's own code.";

pub fn command() -> Command {
    let model = Arg::new("model").value_name("MODEL");
    let all = |help| Arg::new("all").long("all").action(ArgAction::SetTrue).help(help);
    Command::new("vllm-ladder")
        .version(concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILT_FROM"), ")"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .no_binary_name(true)
        .bin_name("vllm-ladder")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .max_term_width(110)
        .after_help(EXAMPLES)
        .subcommands([
            launcher("serve", "Run `vllm serve`, climb the ladder until it serves, and stay in the foreground")
                .after_help(SERVE_NOTES),
            launcher("find", "Climb, prove the result with a request, stop the server, and print the working command")
                .arg(export_format()),
            launcher("plan", "Say whether a command fits, and what the server would be")
                .arg(report_format().visible_alias("format"))
                .arg(
                    Arg::new(AND)
                        .long(AND)
                        .action(ArgAction::SetTrue)
                        .help("The words after it are another server on the same card"),
                ),
            with_options("diagnose", "Explain a saved log and name the next change")
                .arg(
                    Arg::new("file")
                        .value_name("FILE")
                        .value_parser(value_parser!(std::path::PathBuf))
                        .help("The log; standard input by default"),
                )
                .arg(report_format().visible_alias("format")),
            with_options("show", "Print the newest remembered flag set").args([
                model.clone().help("Only for this model"),
                all("List every one"),
                export_format().visible_alias("format"),
            ]),
            with_options("status", "List the servers that run now, their phase, and what each gave up")
                .arg(report_format().visible_alias("format")),
            with_options("forget", "Drop remembered flag sets").args([
                model.help("The model whose flag sets to drop").required_unless_present("all").conflicts_with("all"),
                all("Drop every one"),
            ]),
            Command::new("config")
                .about("Print or check a ladder file")
                .subcommand_required(true)
                .arg_required_else_help(true)
                .subcommands([
                    Command::new("default").about("Print the built-in ladder, or a preset").arg(
                        Arg::new("preset").value_name("PRESET").value_parser(presets::names()).default_value("default"),
                    ),
                    Command::new("check")
                        .about("Check a ladder file")
                        .arg(
                            Arg::new("file")
                                .value_name("FILE")
                                .value_hint(ValueHint::FilePath)
                                .help("A ladder file or preset; by default the one in force"),
                        )
                        .args(OPTIONS.iter().filter(|option| option.name == "config").map(argument)),
                    Command::new("schema").about("Print the ladder file's JSON Schema"),
                ]),
            Command::new("install")
                .about("Copy this program into a folder, and link `vllm` to it there")
                .arg(Arg::new("dir").value_name("DIR").required(true).value_parser(value_parser!(std::path::PathBuf))),
            Command::new("completions")
                .about("Print shell completions")
                .after_help("For bash, save them as ~/.local/share/bash-completion/completions/vllm-ladder.")
                .arg(
                    Arg::new("shell")
                        .value_name("SHELL")
                        .required(true)
                        .value_parser(value_parser!(clap_complete::Shell)),
                ),
            Command::new("man")
                .about("Print the man page")
                .after_help("Save it as ~/.local/share/man/man1/vllm-ladder.1."),
        ])
}

fn launcher(name: &'static str, about: &'static str) -> Command {
    let args = Arg::new("args").value_name("ARGS").num_args(0..).help("The model and flags, as for `vllm serve`");
    with_options(name, about).arg(args)
}

fn with_options(name: &'static str, about: &'static str) -> Command {
    let options = OPTIONS.iter().filter(|option| option.commands.contains(&name));
    Command::new(name).about(about).args_override_self(true).args(options.map(argument))
}

fn argument(option: &LadderOption) -> Arg {
    let default = option.default.map(|value| format!(" [default: {value}]")).unwrap_or_default();
    let arg =
        Arg::new(option.name).long(option.long()).help(format!("{}{default} [env: {}]", option.doc, option.variable()));
    match option.value_name {
        "" => arg.num_args(0..=1).require_equals(true).default_missing_value("true").value_name("BOOL"),
        name => {
            let hint = match name {
                "FILE" => ValueHint::FilePath,
                "DIR" => ValueHint::DirPath,
                _ => ValueHint::Other,
            };
            arg.value_name(name)
                .value_hint(hint)
                .allow_hyphen_values(true)
                .action(if option.is_list() || option.name == "config" { ArgAction::Append } else { ArgAction::Set })
        }
    }
}

fn format() -> Arg {
    Arg::new(FORMAT).long(FORMAT).value_name("F").help("Form of the result")
}

fn export_format() -> Arg {
    format().value_parser(value_parser!(Format)).default_value("shell")
}

fn report_format() -> Arg {
    format().value_parser(["text", "json"]).default_value("text")
}

/// For the commands that take [`report_format`].
pub fn wants_json(matches: &ArgMatches) -> bool {
    matches.get_one::<String>(FORMAT).is_some_and(|format| format == "json")
}
