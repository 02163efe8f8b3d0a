//! The examples in the manual.

use crate::root;

/// The lines of a page's shell blocks, without the comments.
pub fn commands_in(page: &str) -> Vec<String> {
    let text = read(page);
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    blocks.flat_map(str::lines).filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
}

/// The commands that a page shows after a prompt, each with the output that follows it.
pub fn transcripts_in(page: &str) -> Vec<(String, String)> {
    let transcript = |rest: &str| {
        let (command, output) = rest.split("```").next()?.split_once('\n')?;
        Some((command.to_owned(), output.trim_end().to_owned()))
    };
    read(page).split("\n$ ").skip(1).filter_map(transcript).collect()
}

fn read(page: &str) -> String {
    std::fs::read_to_string(root().join("docs").join(page)).expect("the page exists")
}
