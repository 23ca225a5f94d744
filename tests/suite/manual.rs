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

/// Each module of the library may name only those after it, so there is no cycle.
const IMPORT_ORDER: &str = "private testing openapi recovery admin http grpc step function transaction instance caller problem engine \
    observe store format background error digests property_tests";

/// A name that is no module, such as `Error` in `crate::Error`, goes through `lib.rs`, where a cycle would not show.
#[test]
fn imports_run_one_way_and_never_through_lib_rs() {
    fn source(path: &Path) -> String {
        match fs::read_dir(path) {
            Ok(files) => files.map(|file| source(&file.unwrap().path())).collect(),
            Err(_) => fs::read_to_string(path).unwrap(),
        }
    }
    let order: Vec<_> = IMPORT_ORDER.split_whitespace().collect();
    for path in fs::read_dir(root().join("once/src")).unwrap().map(|file| file.unwrap().path()) {
        let module = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "idempotent"].contains(&module) {
            continue;
        }
        let allowed = &order[order.iter().position(|known| *known == module).expect(module)..];
        for line in source(&path).lines().filter(|line| !line.trim_start().starts_with("//")) {
            for path in line.split("crate::").skip(1) {
                let (name, rest) = path.split_at(path.find(|c: char| !(c.is_alphanumeric() || c == '_')).unwrap_or(0));
                assert!(
                    allowed.contains(&name) && (rest.starts_with("::") || name == "background"),
                    "in {module}: {line}"
                );
            }
        }
    }
}
