//! The manual is whole: every page is compiled, and every link leads somewhere.

use std::fs;
use std::path::{Path, PathBuf};

use once_tests::PAGES;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

/// Every file under a directory of the repository, by its path from the root.
fn files(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    match fs::read_dir(root().join(&directory)) {
        Ok(entries) => entries.flat_map(|entry| files(directory.as_ref().join(entry.unwrap().file_name()))).collect(),
        Err(_) => vec![directory.as_ref().into()],
    }
}

fn pages() -> Vec<PathBuf> {
    [files("docs"), ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(PathBuf::from).into()].concat()
}

#[test]
fn every_page_is_compiled_and_listed() {
    let programs: String = files("examples/src/bin").iter().map(read).collect();
    let index = read("docs/README.md");
    for page in files("docs") {
        let is_a_program = programs.contains(&format!("/{}/main.rs", page.file_stem().unwrap().display()));
        assert!(is_a_program || PAGES.contains(&page.to_str().unwrap()), "{} is not compiled", page.display());
        let link = format!("]({})", page.strip_prefix("docs").unwrap().display());
        assert!(index.contains(&link) || page.ends_with("README.md"), "{} is not listed", page.display());
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        for after in read(&page).split("](").skip(1).filter(|after| !after.starts_with("https://")) {
            let link = after.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_heading = |line: &str| {
                line.starts_with('#')
                    && line.trim_start_matches(['#', ' ']).to_lowercase().replace('\'', "").replace(' ', "-") == anchor
            };
            if !(root().join(&target).exists() && (anchor.is_empty() || read(target).lines().any(is_heading))) {
                broken.push(format!("{link} in {}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_that_a_message_or_a_comment_names_exists() {
    let sources = ["once/src", "once-cli/src", "once-macros/src", "examples/src"].map(files).concat();
    let mut named = 0;
    for source in sources {
        let text = read(&source);
        let paths = text.split("docs/").skip(1).filter_map(|after| after.split([' ', '`', '\n']).next());
        for (page, _) in paths.filter_map(|path| path.split_once(".md")) {
            assert!(root().join(format!("docs/{page}.md")).exists(), "docs/{page}.md in {}", source.display());
            named += 1;
        }
    }
    assert!(named > 10);
}

#[test]
fn no_example_keeps_its_records_in_an_in_memory_sqlite_database() {
    for page in pages() {
        assert!(!read(&page).contains("\"sqlite::memory:"), "{}", page.display());
    }
}
