//! `completions` and `man`.

use clap::ArgMatches;
use clap_complete::Shell;
use clap_mangen::Man;

use super::definition;
use crate::exit::{self, Error, Result};

pub fn completions(matches: &ArgMatches) -> Result<u8> {
    let mut script = Vec::new();
    let shell = matches.get_one::<Shell>("shell").copied().unwrap_or(Shell::Bash);
    clap_complete::generate(shell, &mut definition::command(), "vllm-ladder", &mut script);
    super::print(&String::from_utf8_lossy(&script))
}

/// One page for the whole program, with a section for each command.
pub fn man_page() -> Result<u8> {
    let render = || -> std::io::Result<String> {
        let (command, mut page) = (definition::command().disable_help_subcommand(true), Vec::new());
        let whole = Man::new(command.clone());
        whole.render_title(&mut page)?;
        whole.render_name_section(&mut page)?;
        whole.render_synopsis_section(&mut page)?;
        let mut page = String::from_utf8_lossy(&page).into_owned();
        let nested = |parent: &clap::Command| -> Vec<_> {
            let children: Vec<_> = parent
                .get_subcommands()
                .map(|child| (format!("{} {}", parent.get_name(), child.get_name()), child.clone()))
                .collect();
            if children.is_empty() { vec![(parent.get_name().to_owned(), parent.clone())] } else { children }
        };
        for (name, subcommand) in command.get_subcommands().flat_map(nested) {
            let (man, mut section) = (Man::new(subcommand), Vec::new());
            man.render_description_section(&mut section)?;
            man.render_options_section(&mut section)?;
            man.render_extra_section(&mut section)?;
            let section = String::from_utf8_lossy(&section)
                .replace(".SH DESCRIPTION", &format!(".SH \"{}\"", name.to_uppercase()));
            page.push_str(&section.replace(".SH OPTIONS\n", "").replace(".SH EXTRA\n", ".PP\n"));
        }
        Ok(page)
    };
    super::print(&render().map_err(|error| Error::new(exit::FAILED, format!("cannot render the man page: {error}")))?)
}
