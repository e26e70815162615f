//! Compose and Kubernetes, on vLLM's own image. Both read `$$` as one dollar sign.

use super::{Export, Word, comments, word, yaml_string};
use crate::vllm::Form;

const DEVICE_IDS: &str = "device-ids";

struct Container {
    image: String,
    /// The items of a YAML list.
    program: String,
    args: Vec<String>,
    port: u64,
    gpus: u64,
    notes: String,
}

impl Container {
    fn of(export: &Export) -> Self {
        let command = export.set.self_contained_command();
        let flags = command.flags();
        // The image has no `python`, and none of this machine's paths.
        let form = if export.set.python.is_some() { Form::module("python3") } else { Form::Serve };
        let version = export.record.vllm.as_deref().and_then(|version| version.split('+').next());
        let is_tag =
            |version: &&str| version.chars().all(|c| c.is_ascii_alphanumeric() || c == '.') && !version.contains("dev");
        let is_loopback = flags.text("host").is_some_and(|host| ["127.0.0.1", "localhost", "::1"].contains(&host));
        // A container has only its own cards, and numbers them from 0.
        let own_cards = (0..flags.ranks().min(1024)).map(|index| index.to_string()).collect::<Vec<_>>().join(",");
        let renumbered = flags.has(DEVICE_IDS).then(|| command.with(&[format!("--{DEVICE_IDS}"), own_cards]));
        let notes = [
            renumbered.is_some().then(|| "--device-ids counts the container's own cards, not the host's.".to_owned()),
            is_loopback
                .then(|| "--host is a loopback address, which nothing outside the container can reach.".to_owned()),
            flags
                .model()
                .filter(|model| model.starts_with(['/', '.']))
                .map(|model| format!("Mount {model} into the container.")),
        ];
        Self {
            image: format!(
                "vllm/vllm-openai:{}",
                version.filter(is_tag).map_or("latest".into(), |version| format!("v{version}"))
            ),
            program: form.program().into_iter().map(yaml_string).collect::<Vec<_>>().join(", "),
            args: renumbered.as_ref().unwrap_or(&command).text_words(),
            port: flags.count("port").unwrap_or(8000),
            gpus: flags.ranks(),
            notes: comments(notes.into_iter().flatten()),
        }
    }
}

/// The variables, without those that choose among the host's cards.
fn env<'a>(export: &'a Export) -> impl Iterator<Item = (&'a str, Word<'a>)> {
    export.env().filter(|(name, _)| !name.ends_with("_VISIBLE_DEVICES"))
}

fn text(text: &str) -> String {
    yaml_string(&text.replace('$', "$$"))
}

fn block(indent: usize, heading: &str, items: impl Iterator<Item = String>) -> String {
    let items: Vec<_> = items.map(|item| format!("{:indent$}  {item}\n", "")).collect();
    if items.is_empty() { String::new() } else { format!("{:indent$}{heading}:\n{}", "", items.concat()) }
}

pub fn compose(export: &Export) -> String {
    let Container { image, program, args, port, gpus, notes } = Container::of(export);
    let value = |word| match word {
        Word::Text(plain) => text(plain),
        Word::Secret(name) => format!("\"${{{name}:?}}\""),
    };
    let command =
        block(4, "command", args.iter().map(|text| word(export.set, text)).map(|word| format!("- {}", value(word))));
    let environment =
        block(4, "environment", env(export).map(|(name, word)| format!("{}: {}", yaml_string(name), value(word))));
    format!(
        r#"{notes}services:
  vllm:
    image: {image}
    entrypoint: [{program}]
{command}{environment}    ports: ["{port}:{port}"]
    ipc: host
    restart: unless-stopped
    volumes: ["models:/root/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices: [{{ driver: nvidia, count: {gpus}, capabilities: [gpu] }}]
volumes:
  models: {{}}
"#
    )
}

pub fn kubernetes(export: &Export) -> String {
    let Container { image, program, args, port, gpus, notes } = Container::of(export);
    let args = args.iter().map(|text| word(export.set, text)).map(|word| match word {
        Word::Text(plain) => format!("- {}", text(plain)),
        Word::Secret(name) => format!("- \"$({name})\""),
    });
    let plain = env(export).filter_map(|(name, word)| match word {
        Word::Text(plain) => Some(format!("- {{ name: {}, value: {} }}", yaml_string(name), text(plain))),
        Word::Secret(_) => None,
    });
    let secrets = export
        .set
        .secrets
        .iter()
        .map(|name| format!("- {{ name: {name}, valueFrom: {{ secretKeyRef: {{ name: vllm, key: {name} }} }} }}"));
    let (args, env) = (block(10, "args", args), block(10, "env", plain.chain(secrets)));
    format!(
        r"{notes}apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  strategy: {{ type: Recreate }}
  selector:
    matchLabels: {{ app: vllm }}
  template:
    metadata:
      labels: {{ app: vllm }}
    spec:
      # A Service named vllm would otherwise set VLLM_PORT to a URL.
      enableServiceLinks: false
      containers:
        - name: vllm
          image: {image}
          command: [{program}]
{args}{env}          ports: [{{ containerPort: {port} }}]
          readinessProbe:
            tcpSocket: {{ port: {port} }}
          resources:
            limits: {{ nvidia.com/gpu: {gpus} }}
          volumeMounts: [{{ name: shm, mountPath: /dev/shm }}]
      volumes: [{{ name: shm, emptyDir: {{ medium: Memory }} }}]
"
    )
}
