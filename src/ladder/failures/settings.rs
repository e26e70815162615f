//! The cures whose values follow from the machine.

use super::remedy::Setting;
use crate::detect::{Diagnosis, Sign};
use crate::ladder::step::{Move, Scope, unless};
use crate::vllm::flag;

type Taken = Result<Move, &'static str>;

/// The RAM for one compiler of a large kernel. It is a guess.
const GIB_FOR_A_JOB: f64 = 8.0;
const MOST_JOBS: u64 = 4;

const NO_FOLDER: &str = "there is no folder that we may move, or none to move it to";
const JOBS: &str = "MAX_JOBS";
const PORT: &str = "VLLM_PORT";
const NO_COMPILE_CACHE: &str = "VLLM_DISABLE_COMPILE_CACHE";

const COMPILE_CACHES: &[&str] = &["VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"];
const OTHER_CACHES: &[&str] = &[
    "VLLM_CONFIG_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCH_EXTENSIONS_DIR",
    "TILELANG_CACHE_DIR",
    "TVM_FFI_CACHE_DIR",
];
const HUB_CODE: &[&str] = &["HF_MODULES_CACHE"];
const HUB_DOWNLOADS: &[&str] = &["HF_HUB_CACHE", "HF_XET_CACHE"];
/// We never set these, since the user's token and models lie below them.
const HUB_HOMES: &[&str] = &["HF_HOME", "HUGGINGFACE_HUB_CACHE"];
const FOLDERS: &[&[&str]] = &[COMPILE_CACHES, OTHER_CACHES, HUB_CODE, HUB_DOWNLOADS, HUB_HOMES];

pub const FEWER_JOBS: Setting = Setting::Computed(&[&[JOBS]], fewer_jobs);
pub const DROP_PORT: Setting = Setting::Computed(&[&[PORT]], drop_port);
pub const FRESH_CACHE: Setting = Setting::Computed(&[COMPILE_CACHES, &[NO_COMPILE_CACHE]], fresh_cache);
pub const WRITABLE_CACHE: Setting = Setting::Computed(FOLDERS, writable_cache);

/// The user's count is a ceiling.
fn fewer_jobs(scope: &Scope, _: &Diagnosis) -> Taken {
    let now = scope.variable(JOBS).and_then(|jobs| jobs.trim().parse::<u64>().ok());
    unless(now.is_some_and(|jobs| jobs <= 1), "kernels are already built one at a time")?;
    let by_ram = scope.facts.host_free_gib.map_or(MOST_JOBS, |free| (free / GIB_FOR_A_JOB) as u64);
    Ok(Move::variable(JOBS, now.map_or(by_ram, |jobs| by_ram.min(jobs / 4)).clamp(1, MOST_JOBS)))
}

fn drop_port(scope: &Scope, _: &Diagnosis) -> Taken {
    unless(scope.variable(PORT).is_some_and(|port| !port.contains("://")), "you set the port")?;
    Ok(Move::variable(PORT, ""))
}

/// Where the user chose vLLM's folder, it stays, and vLLM is told not to read it.
fn fresh_cache(scope: &Scope, log: &Diagnosis) -> Taken {
    let is_chosen =
        scope.variable(COMPILE_CACHES[0]).is_some() || scope.flags.json(flag::COMPILATION).contains_key("cache_dir");
    let unread = (is_chosen && scope.variable(NO_COMPILE_CACHE).is_none()).then(|| Move::variable(NO_COMPILE_CACHE, 1));
    moved(COMPILE_CACHES, scope, log).into_iter().chain(unread).reduce(Move::and).ok_or(NO_FOLDER)
}

fn writable_cache(scope: &Scope, log: &Diagnosis) -> Taken {
    let chosen = FOLDERS.concat().into_iter().filter_map(|name| scope.variable(name));
    let mut chosen = chosen.chain(scope.flags.text("download-dir"));
    unless(chosen.any(|path| log.says(&format!("'{path}'|'{path}/"))), "you chose that folder")?;
    let mut names = [COMPILE_CACHES, OTHER_CACHES].concat();
    if HUB_HOMES.iter().all(|name| scope.variable(name).is_none()) {
        names.extend(HUB_CODE);
        names.extend(HUB_DOWNLOADS.iter().filter(|_| log.shows(Sign::HubCacheUnwritable)));
    }
    moved(&names, scope, log).ok_or(NO_FOLDER)
}

/// Those of these folders that the user has not chosen, each below the spare one.
fn moved(names: &[&str], scope: &Scope, log: &Diagnosis) -> Option<Move> {
    let spare = log.spare_folder.as_deref()?;
    let free = names.iter().filter(|name| scope.variable(name).is_none());
    free.map(|name| Move::variable(name, format!("{spare}/{}", name.to_lowercase()))).reduce(Move::and)
}
