//! Asks the drivers for their cards, on another thread, because a sick driver can hang any call.

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use tokio::sync::oneshot;

use super::gpus::Gpu;
use super::{amd, memory, nvidia};
use crate::worker::run_within;

/// Opening a driver without persistence mode takes a few seconds.
const TIMEOUT: Duration = Duration::from_secs(5);

type Reading = Result<Vec<Gpu>, NvmlError>;

#[derive(Default)]
pub struct Driver {
    requests: Option<mpsc::Sender<oneshot::Sender<Reading>>>,
    is_nvml_given_up: bool,
    is_amdgpu_given_up: bool,
}

impl Driver {
    /// Every GPU in NVML's order. An error is worth a warning, and is given only once.
    pub async fn read_nvidia(&mut self) -> Result<Vec<Gpu>, String> {
        if self.is_nvml_given_up {
            return Ok(vec![]);
        }
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.get_or_insert_with(spawn).send(reply);
        let problem = match tokio::time::timeout(TIMEOUT, answer).await {
            Ok(Ok(Ok(gpus))) => return Ok(gpus),
            Ok(Ok(Err(NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded | NvmlError::LibraryNotFound))) => {
                None
            }
            Ok(Ok(Err(error))) => Some(format!("NVML failed ({error})")),
            _ => Some("NVML does not answer".into()),
        };
        self.is_nvml_given_up = true;
        problem.map_or(Ok(vec![]), |problem| Err(format!("{problem}; going by vLLM's log alone")))
    }

    /// Every GPU in ROCm's order, with errors as for NVIDIA's.
    pub async fn read_amd(&mut self) -> Result<Vec<Gpu>, String> {
        // Most machines are spared the thread.
        if self.is_amdgpu_given_up || !Path::new("/dev/kfd").exists() {
            return Ok(vec![]);
        }
        let gpus = run_within(TIMEOUT, || amd::read(Path::new("/"), memory::ram())).await;
        self.is_amdgpu_given_up = gpus.is_none();
        gpus.ok_or_else(|| "the amdgpu driver does not answer; going by vLLM's log alone".into())
    }

    /// Lets go of the driver, so that a GPU can be reset while we idle.
    pub fn close(&mut self) {
        self.requests = None;
    }
}

fn spawn() -> mpsc::Sender<oneshot::Sender<Reading>> {
    let (sender, requests) = mpsc::channel::<oneshot::Sender<Reading>>();
    // If no thread can start, the request is dropped and reads as no answer.
    let _ = std::thread::Builder::new().name("nvml".into()).spawn(move || match Nvml::init() {
        Ok(nvml) => requests.iter().for_each(|reply| drop(reply.send(nvidia::read(&nvml)))),
        Err(error) => drop(requests.recv().map(|reply| reply.send(Err(error)))),
    });
    sender
}
