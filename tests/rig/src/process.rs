//! A child process that is killed when it is dropped.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

#[derive(Debug)]
pub struct Process(Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .spawn()
                .unwrap_or_else(|error| panic!("{command:?}: {error}; scripts/test-all installs the servers")),
        )
    }

    /// Starts a program that prints a line which ends with `http://ADDRESS`.
    pub fn serve(command: &mut Command) -> (Self, SocketAddr) {
        let mut process = Self::start(command.stdout(Stdio::piped()));
        let (mut output, mut line) = (BufReader::new(process.0.stdout.take().unwrap()), String::new());
        while !line.contains("http://") && output.read_line(&mut line).unwrap() > 0 {}
        std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()));
        let address = line.trim().rsplit_once("http://").and_then(|(_, address)| address.parse().ok());
        (process, address.unwrap_or_else(|| panic!("{command:?} printed no address: {line:?}")))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(&mut self) {
        self.end(Signal::KILL);
    }

    /// Sends SIGTERM, and waits. Returns whether the process ended without an error.
    pub fn terminate(&mut self) -> bool {
        self.end(Signal::TERM);
        self.0.wait().unwrap().success()
    }

    pub(crate) fn has_exited(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    pub(crate) fn end(&mut self, signal: Signal) {
        // Once it has been waited for, its id may be another process's.
        if !self.has_exited() {
            self.signal(signal);
            self.0.wait().unwrap();
        }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
