//! The manual is whole: every page is a doctest, and every link leads somewhere.

use std::fs;
use std::path::Path;

use once_tests::PAGES;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn every_page_is_compiled_and_listed_in_the_readme() {
    let readme = fs::read_to_string(root().join("README.md")).unwrap();
    for file in fs::read_dir(root().join("docs")).unwrap() {
        let page = format!("docs/{}", file.unwrap().file_name().display());
        assert!(PAGES.contains(&&*page) && readme.contains(&format!("]({page})")), "{page}");
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in PAGES.iter().map(|page| root().join(page)) {
        for after in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = after.split(')').next().unwrap();
            if link.starts_with("https://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_heading = |line: &str| {
                line.starts_with('#')
                    && line.trim_start_matches(['#', ' ']).to_lowercase().replace('\'', "").replace(' ', "-") == anchor
            };
            let has_anchor = || anchor.is_empty() || fs::read_to_string(&target).unwrap().lines().any(is_heading);
            assert!(target.exists() && has_anchor(), "{link} in {}", page.display());
        }
    }
}

#[test]
fn no_example_keeps_its_records_in_an_in_memory_sqlite_database() {
    for page in PAGES {
        assert!(!fs::read_to_string(root().join(page)).unwrap().contains("\"sqlite::memory:"), "{page}");
    }
}
