//! A checkpoint's folder on this machine.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::layout::{MOST_HEADER_BYTES, Source};
use crate::host::files;
use crate::model::Tensors;

pub struct Folder {
    pub path: PathBuf,
    names: Vec<String>,
}

impl Folder {
    pub fn list(path: PathBuf) -> Self {
        let files = files::list(&path).into_iter().filter(|file| file.is_file());
        Self { names: files.map(|file| files::name_of(&file).to_owned()).collect(), path }
    }

    pub fn has_any(&self, extensions: &[&str]) -> bool {
        self.names.iter().filter_map(|name| name.rsplit_once('.')).any(|(_, ending)| extensions.contains(&ending))
    }

    pub fn safetensors_bytes(&self) -> u64 {
        let shards = self.names.iter().filter(|name| name.ends_with(".safetensors"));
        shards.filter_map(|name| self.path.join(name).metadata().ok()).map(|file| file.len()).sum()
    }

    pub fn tensors(&self, shards: &[String], config: &Value) -> Result<Tensors, String> {
        let mut tensors = Tensors::new(config);
        for shard in shards {
            let added = header(&self.path.join(shard)).and_then(|header| Ok(tensors.add_header(&header)?));
            added.map_err(|error| self.problem_in(shard, &error.to_string()))?;
        }
        Ok(tensors)
    }
}

impl Source for Folder {
    const IS_COMPLETE: bool = false;

    fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    fn has(&self, name: &str) -> bool {
        self.path.join(name).is_file()
    }

    fn read(&self, name: &str, most_bytes: u64) -> Result<Vec<u8>, String> {
        files::read(&self.path.join(name), most_bytes).map_err(|error| self.problem_in(name, &error.to_string()))
    }

    fn problem_in(&self, name: &str, problem: &str) -> String {
        format!("{}: {problem}", self.path.join(name).display())
    }
}

fn header(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MOST_HEADER_BYTES.min(file.metadata()?.len()) {
        return Err(io::Error::other(format!("its header claims {length} bytes")));
    }
    let mut header = vec![0; length as usize];
    file.read_exact(&mut header).map(|()| header)
}
