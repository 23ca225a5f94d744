//! The built binary, used as an operator uses it.

mod after_a_crash;
mod input;
mod recovery;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// The binary, with its store and keys in the environment.
#[derive(Default)]
struct Cli {
    url: String,
    keyring: String,
}

#[derive(Debug)]
struct Output {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Cli {
    /// The tests' own name for a Cluster is not the command line's, which detects one.
    fn new(url: &str) -> Self {
        Self { url: url.trim_start_matches("cluster+").into(), ..Self::default() }
    }

    /// Arguments are split at `|` if there is one, and otherwise at spaces.
    fn answering(&self, arguments: &str, reply: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_once"));
        command.args(arguments.split(if arguments.contains('|') { '|' } else { ' ' }));
        command.env("ONCE_STORE", &self.url).env("ONCE_KEYRING", &self.keyring);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(reply.as_bytes());
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Output { code: output.status.code().unwrap(), stdout, stderr }
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> String {
        let output = self.answering(arguments, "");
        assert_eq!((output.code, &*output.stderr), (0, ""), "{arguments}");
        output.stdout
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Vec<Value> {
        self.run(&format!("{arguments} --json")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Checks that the command prints one line, which has `words` and no password.
    #[track_caller]
    fn assert_refuses(&self, arguments: &str, code: i32, words: &str) {
        let output = self.answering(arguments, "");
        let is_one_line = output.stdout.is_empty() && output.stderr.lines().count() == 1;
        let is_clear = output.stderr.contains(words) && !output.stderr.contains("hunter2");
        assert!(output.code == code && is_one_line && is_clear, "{arguments}: {output:?}");
    }
}
