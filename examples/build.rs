//! Writes out the programs of the guide and the recipes, so that what a reader copies is what the tests run.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

fn main() -> std::io::Result<()> {
    let output = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    for part in ["guide", "recipes"] {
        let directory = Path::new("../docs").join(part);
        println!("cargo::rerun-if-changed={}", directory.display());
        let mut pages = fs::read_dir(directory)?.map(|file| Ok(file?.path())).collect::<std::io::Result<Vec<_>>>()?;
        pages.sort();
        // A chapter keeps the files of those before it, unless it replaces them.
        let mut files = BTreeMap::new();
        for page in pages {
            for block in fs::read_to_string(&page)?.split("```rust").skip(1) {
                let code = block.split("```").next().unwrap_or_default();
                let name = code.strip_prefix("\n// src/").and_then(|rest| rest.lines().next());
                let name =
                    name.unwrap_or_else(|| panic!("a block in {} must start with `// src/NAME.rs`", page.display()));
                files.insert(name.to_owned(), code.to_owned());
            }
            let program = output.join(page.file_stem().expect("a page has a name"));
            fs::create_dir_all(&program)?;
            files.iter().try_for_each(|(name, code)| fs::write(program.join(name), code))?;
        }
    }
    Ok(())
}
