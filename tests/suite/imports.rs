//! The library's modules, and the files within them, import in one direction.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// Each module of the library may name only those after it.
const IMPORT_ORDER: &str = "private testing openapi recovery admin http grpc step function transaction instance caller problem engine \
    observe store format background error digests property_tests";

/// An instance holds these for the modules above it.
const HELD_BY_AN_INSTANCE: [&str; 2] = ["http::settings::HttpSettings", "recovery::registry::Registry"];

fn source_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("once/src")
}

/// Each source file under `path`, with its lines that are not comments.
fn sources(path: &Path) -> Vec<(PathBuf, String)> {
    if let Ok(files) = fs::read_dir(path) {
        return files.flat_map(|file| sources(&file.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    vec![(path.to_owned(), code.join("\n"))]
}

/// A name that is no module, such as `Error` in `crate::Error`, goes through `lib.rs`, where a cycle would not show.
#[test]
fn modules_import_one_way_and_never_through_lib_rs() {
    let order: Vec<_> = IMPORT_ORDER.split_whitespace().collect();
    for path in fs::read_dir(source_root()).unwrap().map(|file| file.unwrap().path()) {
        let module = path.file_stem().unwrap().to_str().unwrap();
        if ["lib", "idempotent"].contains(&module) {
            continue;
        }
        let allowed = &order[order.iter().position(|known| *known == module).expect(module)..];
        for (file, code) in sources(&path) {
            for path in code.split("crate::").skip(1) {
                let (name, rest) = path.split_at(path.find(|c: char| !(c.is_alphanumeric() || c == '_')).unwrap_or(0));
                let is_held = module == "instance" && HELD_BY_AN_INSTANCE.iter().any(|held| path.starts_with(held));
                let is_allowed = allowed.contains(&name) && (rest.starts_with("::") || name == "background");
                assert!(is_allowed || is_held, "{} names crate::{name}", file.display());
            }
        }
    }
}

/// The module that a file is, such as `["engine", "run"]` for `engine/run/mod.rs`.
fn module_of(file: &Path) -> Vec<String> {
    let path = file.strip_prefix(source_root()).unwrap().with_extension("");
    path.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod").collect()
}

/// Each path in a `use` tree that has no white space, as its segments.
fn paths_in(tree: &str) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    let mut path: Vec<String> = Vec::new();
    let mut group_starts = vec![0];
    for piece in tree.split_inclusive(['{', ',', '}']) {
        let names = piece.trim_end_matches(['{', ',', '}']);
        path.extend(names.split("::").filter(|name| !name.is_empty()).map(str::to_owned));
        if piece.ends_with('{') {
            group_starts.push(path.len());
            continue;
        }
        paths.extend((!names.is_empty()).then(|| path.clone()));
        if piece.ends_with('}') {
            group_starts.pop();
        }
        path.truncate(group_starts[group_starts.len() - 1]);
    }
    paths
}

/// The paths that a file's top-level `use` items name, from the crate's root.
fn imports_of(module: &[String], code: &str) -> Vec<Vec<String>> {
    let starts = ["\nuse ", "\npub use ", "\npub(crate) use ", "\npub(super) use "];
    let trees = starts.iter().flat_map(|start| code.split(start).skip(1)).map(|rest| rest.split(';').next().unwrap());
    let absolute = |path: Vec<String>| {
        let supers = path.iter().take_while(|name| *name == "super").count();
        match &*path[0] {
            "crate" => Some(path[1..].to_vec()),
            "self" => Some([module, &path[1..]].concat()),
            "super" => Some([&module[..module.len() - supers], &path[supers..]].concat()),
            _ => None,
        }
    };
    trees.flat_map(|tree| paths_in(&tree.split_whitespace().collect::<String>())).filter_map(absolute).collect()
}

#[test]
fn no_file_imports_one_that_leads_back_to_it() {
    for folder in ["engine", "recovery", "function", "step", "store/redis"] {
        let files = sources(&source_root().join(folder))
            .into_iter()
            .filter(|(file, _)| !file.iter().any(|part| part == "tests" || part == "tests.rs"));
        let files: BTreeMap<_, _> = files.map(|(file, code)| (module_of(&file), format!("\n{code}"))).collect();
        let file_of =
            |path: Vec<String>| files.keys().filter(|module| path.starts_with(module)).max_by_key(|it| it.len());
        let imported =
            |module, code| imports_of(module, code).into_iter().filter_map(file_of).filter(move |it| it[..] != *module);
        let mut left: BTreeMap<_, Vec<_>> =
            files.iter().map(|(module, code)| (module, imported(module, code).collect())).collect();
        assert!(left.values().any(|imports| imports.len() > 1), "no imports were found in {folder}");
        while let Some(leaf) =
            left.iter().find(|(_, imports)| imports.iter().all(|it| !left.contains_key(it))).map(|(it, _)| *it)
        {
            left.remove(leaf);
        }
        assert!(left.is_empty(), "these are in a cycle, or import one: {:?}", left.keys());
    }
}
