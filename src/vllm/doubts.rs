//! The flags, variables and releases whose effect on memory we do not know. With any, our figures are estimates.

use super::bearing::{Bearing, Unknown};
use super::{Flags, Release, flag, table_rows};
use crate::text::{matches_glob, shorten};

/// A short reason for each. None quotes a value, which may be a secret.
pub fn doubts(flags: &Flags, variables: &[(String, String)], release: Option<Release>) -> Vec<String> {
    let of_flags = flags.iter().filter_map(|(name, _)| {
        let unknown = flag::bearing(name).map_or(Err(Unknown::Name), |bearing| bearing.check(flags.values(name)));
        Some(reason(&format!("--{name}"), &unknown.err()?))
    });
    let of_variables = variables.iter().filter(|(_, value)| !value.is_empty()).filter_map(|(name, value)| {
        let unknown = variable_bearing(name)?.check(std::slice::from_ref(value));
        Some(reason(name, &unknown.err()?))
    });
    release.and_then(unread_release).into_iter().chain(of_flags).chain(of_variables).collect()
}

/// The reason, for a release outside those whose source was read.
pub fn unread_release(release: Release) -> Option<String> {
    let (side, known) = if release > Release::NEWEST {
        ("newer", Release::NEWEST)
    } else if release < Release::OLDEST {
        ("older", Release::OLDEST)
    } else {
        return None;
    };
    Some(format!("vLLM {release} is {side} than {known}, and we do not know how it uses memory"))
}

fn variable_bearing(name: &str) -> Option<Bearing> {
    let (_, columns) = table_rows(include_str!("variables.txt")).find(|(glob, _)| matches_glob(glob, name))?;
    Some(Bearing::read(columns))
}

fn reason(name: &str, unknown: &Unknown) -> String {
    let name = shorten(name, 60);
    let subject = match unknown {
        Unknown::Name => format!("`{name}`"),
        Unknown::Value => format!("this value of `{name}`"),
        Unknown::Key(key) => format!("`{key}` in `{name}`"),
    };
    format!("we do not know what {subject} does to memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_flags(line: &str) -> Vec<String> {
        doubts(&Flags::parse(&shell_words::split(line).unwrap()), &[], None)
    }

    fn of_variables(line: &str) -> Vec<String> {
        let pairs = line.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        doubts(&Flags::default(), &pairs.map(|(name, value)| (name.into(), value.into())).collect::<Vec<_>>(), None)
    }

    #[test]
    fn an_ordinary_command_raises_no_doubt() {
        let line = r#"org/model --host 0.0.0.0 --port 80 --api-key a b --served-model-name m --trust-remote-code
            --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 --chat-template t.jinja
            --disable-log-requests --uvicorn-log-level warning --no-enable-prefix-caching -tp 2 --dtype=half
            --max_model_len 8K --kv-cache-dtype fp8 -q awq_marlin -cc.cudagraph_mode FULL_DECODE_ONLY -O3
            --limit-mm-per-prompt.image 2 --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"#;
        assert_eq!(of_flags(line), [""; 0]);
    }

    #[test]
    fn a_flag_a_value_or_a_key_that_is_not_listed_is_named() {
        for (line, named) in [
            ("--quantization-config.linear fp8_per_block", "`--quantization-config`"),
            ("--a-forks-flag 3", "`--a-forks-flag`"),
            ("--kv-cache-dtype-skip-layers 1 2", "`--kv-cache-dtype-skip-layers`"),
            ("--mamba-ssm-cache-dtype int8", "this value of `--mamba-ssm-cache-dtype`"),
            ("--cpu-offload-params experts visual", "this value of `--cpu-offload-params`"),
            ("-q nvfp4_weight_only", "this value of `--quantization`"),
            ("--hf-overrides {broken", "this value of `--hf-overrides`"),
            ("-cc.mode 0", "`mode` in `--compilation-config`"),
            (r#"-sc '{"method": "mtp", "quantization": "fp8"}'"#, "`quantization` in `--speculative-config`"),
        ] {
            assert_eq!(of_flags(line), [format!("we do not know what {named} does to memory")]);
        }
    }

    #[test]
    fn the_variables_of_an_image_and_of_a_pod_raise_no_doubt() {
        let variables = "PATH=/bin CUDA_VERSION=12.9.1 NVIDIA_VISIBLE_DEVICES=all NV_CUDA_CUDART_VERSION=12.9
            TORCH_CUDA_ARCH_LIST=9.0 VLLM_USAGE_SOURCE=production-docker-image VLLM_BUILD_COMMIT=abc VLLM_API_KEY=k
            VLLM_LOGGING_LEVEL=DEBUG NCCL_DEBUG=INFO HF_HOME=/hf VLLM_SERVICE_HOST=10.0.0.1 VLLM_SERVICE_PORT=80
            VLLM_ROUTER_PORT=tcp://10.0.0.1:80 VLLM_PORT_80_TCP_ADDR=10.0.0.1 VLLM_SERVICE_PORT_HTTP=80 VLLM_NEW=
            VLLM_LADDER_KEEP=eager PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,max_split_size_mb:512";
        assert_eq!(of_variables(variables), [""; 0]);
    }

    #[test]
    fn a_variable_that_is_not_listed_is_named_without_its_value() {
        for (name, value) in [
            ("VLLM_PP_LAYER_PARTITION", "20,12"),
            ("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", "0"),
            ("VLLM_OF_A_FORK", "hunter2"),
            ("VLLM_USE_V1", "0"),
            ("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync"),
            ("ENABLE_KVCACHED", "true"),
        ] {
            let doubts = of_variables(&format!("{name}={value}"));
            assert!(doubts.len() == 1 && doubts[0].contains(name) && !doubts[0].contains(value), "{doubts:?}");
        }
    }

    #[test]
    fn only_the_releases_that_were_read_are_trusted() {
        let count = |release| doubts(&Flags::default(), &[], Some(release)).len();
        let next = Release(0, Release::NEWEST.1 + 1, 0);
        assert_eq!([Release(0, 5, 4), Release::OLDEST, Release::NEWEST, next].map(count), [1, 0, 0, 1]);
    }

    #[test]
    fn every_row_has_one_bearing() {
        let rows = [include_str!("flags.txt"), include_str!("variables.txt")].into_iter().flat_map(str::lines);
        for row in rows.filter(|row| !row.is_empty() && !row.starts_with('#')) {
            let bearings = row.split(' ').filter(|column| ["harmless", "modelled", "unknown"].contains(column));
            assert_eq!(bearings.count(), 1, "{row}");
        }
    }
}
