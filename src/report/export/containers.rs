//! Compose and Kubernetes, on vLLM's own image. Both read `$$` as one dollar sign.
//!
//! A server that ran with `--ladder-listen` keeps vllm-ladder in front of it, so that its probes have a port to ask.

use super::{Export, Word, comments, word, yaml_string};
use crate::vllm::Form;

const DEVICE_IDS: &str = "device-ids";

struct Container {
    image: String,
    /// The items of a YAML list.
    program: String,
    args: Vec<String>,
    port: u64,
    listen_port: Option<u16>,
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
        let mut container = Self {
            listen_port: export.record.listen_port,
            image: format!(
                "vllm/vllm-openai:{}",
                version.filter(is_tag).map_or("latest".into(), |version| format!("v{version}"))
            ),
            program: form.program().into_iter().map(yaml_string).collect::<Vec<_>>().join(", "),
            args: renumbered.as_ref().unwrap_or(&command).text_words(),
            port: flags.count("port").unwrap_or(8000),
            gpus: flags.ranks(),
            notes: comments(notes.into_iter().flatten()),
        };
        if let Some(port) = container.listen_port {
            let (own, version) = (env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
            let note =
                format!("Build the image from {own}'s configs/deploy/Dockerfile, with VLLM_IMAGE={}.", container.image);
            container.notes += &comments([note]);
            container.image = format!("{own}:{version}");
            let rest = if export.set.python.is_some() { container.program } else { yaml_string("serve") };
            container.program = format!("{}, {rest}", yaml_string(own));
            container.args.push(format!("--ladder-listen=0.0.0.0:{port}"));
        }
        container
    }
}

/// The variables, without those that choose among the host's cards or name its folders.
fn env<'a>(export: &'a Export) -> impl Iterator<Item = (&'a str, Word<'a>)> {
    let is_local =
        |name: &str| export.set.changes.iter().any(|change| change.is_local() && change.env.contains_key(name));
    export.env().filter(move |(name, _)| !name.ends_with("_VISIBLE_DEVICES") && !is_local(name))
}

/// A YAML string in which no variable is expanded.
fn literal(text: &str) -> String {
    yaml_string(&text.replace('$', "$$"))
}

fn block(indent: usize, heading: &str, items: impl Iterator<Item = String>) -> String {
    let items: Vec<_> = items.map(|item| format!("{:indent$}  {item}\n", "")).collect();
    if items.is_empty() { String::new() } else { format!("{:indent$}{heading}:\n{}", "", items.concat()) }
}

pub fn compose(export: &Export) -> String {
    let Container { image, program, args, port, listen_port, gpus, notes } = Container::of(export);
    let value = |word| match word {
        Word::Text(plain) => literal(plain),
        Word::Secret(name) => format!("\"${{{name}:?}}\""),
    };
    let command = block(4, "command", args.iter().map(|arg| format!("- {}", value(word(export.set, arg)))));
    let environment =
        block(4, "environment", env(export).map(|(name, word)| format!("{}: {}", yaml_string(name), value(word))));
    let healthcheck = listen_port.map_or_else(String::new, |port| {
        let ask = format!("import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/ready')");
        let lines = [format!(r#"test: ["CMD", "python3", "-c", "{ask}"]"#), "interval: 10s".into()];
        block(4, "healthcheck", lines.into_iter())
    });
    format!(
        r#"{notes}services:
  vllm:
    image: {image}
    entrypoint: [{program}]
{command}{environment}{healthcheck}    ports: ["{port}:{port}"]
    ipc: host
    restart: unless-stopped
    volumes: ["models:/root/.cache/huggingface", "compiled:/root/.cache/vllm"]
    deploy:
      resources:
        reservations:
          devices: [{{ driver: nvidia, count: {gpus}, capabilities: [gpu] }}]
volumes:
  models: {{}}
  compiled: {{}}
"#
    )
}

pub fn kubernetes(export: &Export) -> String {
    let Container { image, program, args, port, listen_port, gpus, notes } = Container::of(export);
    let args = args.iter().map(|text| word(export.set, text)).map(|word| match word {
        Word::Text(plain) => format!("- {}", literal(plain)),
        Word::Secret(name) => format!("- \"$({name})\""),
    });
    let plain = env(export).filter_map(|(name, word)| match word {
        Word::Text(plain) => Some(format!("- {{ name: {}, value: {} }}", yaml_string(name), literal(plain))),
        Word::Secret(_) => None,
    });
    let secrets = export
        .set
        .secrets
        .iter()
        .map(|name| format!("- {{ name: {name}, valueFrom: {{ secretKeyRef: {{ name: vllm, key: {name} }} }} }}"));
    let (args, env) = (block(10, "args", args), block(10, "env", plain.chain(secrets)));
    let probes = match listen_port {
        Some(port) => {
            let probe = |path| format!("httpGet: {{ path: {path}, port: {port} }}");
            let patient = ["timeoutSeconds: 10".into(), "failureThreshold: 6".into()];
            block(10, "readinessProbe", [probe("/ready")].into_iter())
                + &block(10, "livenessProbe", [probe("/live")].into_iter().chain(patient))
        }
        None => block(10, "readinessProbe", [format!("tcpSocket: {{ port: {port} }}")].into_iter()),
    };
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
{probes}          resources:
            limits: {{ nvidia.com/gpu: {gpus} }}
          volumeMounts:
            - {{ name: shm, mountPath: /dev/shm }}
            - {{ name: caches, mountPath: /root/.cache }}
      volumes:
        - {{ name: shm, emptyDir: {{ medium: Memory }} }}
        # The model, and what vLLM has compiled for it. Where a hostPath is not allowed, name a claim here.
        - {{ name: caches, hostPath: {{ path: /var/cache/vllm, type: DirectoryOrCreate }} }}
"
    )
}
