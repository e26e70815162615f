//! `forget`.

use std::io::ErrorKind;

use clap::ArgMatches;

use super::show;
use crate::exit::{self, Error, Result};
use crate::records::{self, Climbs, Endings, Spoiled, Store};

pub fn run(matches: &ArgMatches) -> Result<u8> {
    let places = show::places("forget", matches)?;
    let store = Store::new(&places.folder);
    let (listing, model) = (Store::list(&places, ""), matches.get_one::<String>("model"));
    let set_aside = listing.set_aside.iter().filter(|_| model.is_none()).map(|(path, _)| path);
    let paths: Vec<_> = show::of_model(&listing.records, model).map(|(path, _)| path).chain(set_aside).collect();
    let climbs = Climbs::new(&places.folder).paths(model.map(String::as_str));
    let spoiled: Vec<_> =
        places.all().flat_map(|folder| Spoiled::new(folder).paths(model.map(String::as_str))).collect();
    records::note_killed(&places.folder);
    let endings = Endings::new(&places.folder).paths(model.map(String::as_str));
    for path in paths.iter().copied().chain(&climbs).chain(&spoiled).chain(&endings) {
        if let Some(error) = std::fs::remove_file(path).err().filter(|error| error.kind() != ErrorKind::NotFound) {
            return Err(Error::new(exit::FAILED, format!("cannot remove {}: {error}", path.display())));
        }
    }
    super::tell(&match paths.len() {
        0 if !climbs.is_empty() => "forgot an unfinished climb".into(),
        0 if !spoiled.is_empty() => "forgot which steps spoiled the answers".into(),
        0 if !endings.is_empty() => "forgot how it last ended".into(),
        0 => show::nothing_for(model, &store),
        1 => "forgot 1 flag set".into(),
        count => format!("forgot {count} flag sets"),
    });
    Ok(exit::OK)
}
