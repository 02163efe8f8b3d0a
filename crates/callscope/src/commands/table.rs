//! The options that `report` and `top` share, and the table that they come to.

use anyhow::{Result, bail, ensure};
use callscope_report::Style;
use callscope_report::profile::{Column, Key, Profile, Row, Table};
use callscope_report::stacks::Root;
use clap::builder::{PossibleValuesParser, TypedValueParser};

#[derive(Clone, clap::Args)]
pub struct TableArgs {
    /// Make a row for each value of these: an argument, a capture, $retval, comm, pid or tid
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    pub by: Vec<Key>,

    /// Add a histogram of each row's durations, in powers of two
    #[arg(long)]
    pub hist: bool,

    /// The column to sort by, largest first
    #[arg(short, long, value_name = "COLUMN", default_value = "total")]
    #[arg(value_parser = PossibleValuesParser::new(Column::NAMES).try_map(|name| name.parse::<Column>()))]
    pub sort: Column,

    /// Print only the first N rows
    #[arg(short = 'n', long, value_name = "N")]
    top: Option<usize>,

    /// A table, a JSON object a line, or comma-separated values
    #[arg(long, default_value = "text")]
    pub format: Format,

    /// The table has no times.
    #[arg(skip)]
    pub counts_only: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "tree")]
    Text,
    Json,
    Csv,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum RootChoice {
    /// The process if there are several programs, and otherwise the function
    Auto,
    /// The name of the process
    Process,
    /// The outermost function
    Function,
}

impl From<RootChoice> for Root {
    fn from(choice: RootChoice) -> Root {
        match choice {
            RootChoice::Auto => Root::Auto,
            RootChoice::Process => Root::Process,
            RootChoice::Function => Root::Function,
        }
    }
}

impl TableArgs {
    /// Finds mistakes before any work is done.
    pub fn check(&self) -> Result<()> {
        ensure!(
            !self.hist || self.format != Format::Csv,
            "CSV has no room for --hist: use --format json"
        );
        Ok(())
    }

    /// Fails if the trace lacks the column to sort by.
    pub fn check_sort(&self, has_scheduling: bool) -> Result<()> {
        let name = self.sort.name();
        ensure!(
            has_scheduling || !self.sort.needs_scheduling(),
            "--sort {name} needs a trace that was made with --sched"
        );
        Ok(())
    }

    /// The bytes to print. `earlier` are the rows to compare with.
    pub fn render(&self, rows: Vec<Row>, earlier: Option<Vec<Row>>, style: Style) -> Vec<u8> {
        let table = match earlier {
            Some(earlier) => Table::comparing(rows, earlier),
            None => Table::new(rows),
        };
        let mut table = table.showing(&self.by, self.hist);
        if self.counts_only {
            table = table.with_counts_only();
        }
        table.rank(self.sort, self.top.unwrap_or(usize::MAX));
        match self.format {
            Format::Text => table.text(style),
            Format::Json => table.json(),
            Format::Csv => table.csv(),
        }
    }
}

/// Fails if the profile has no rows only because of a key that no call had.
pub fn check_keys(profile: &Profile) -> Result<()> {
    if let Some(key) = profile.unknown_keys().next() {
        bail!(
            "--by {key}: no call has such a value; it must be a parameter, a capture or a member of one"
        );
    }
    Ok(())
}
