//! A child process that exchanges lines of text or binary frames, and that can neither hang driftgate nor outlive it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use shared_child::SharedChild;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::engine::frames::read_frame;
use crate::engine::system::kill_group;
use crate::util::{Failure, ProblemKind, Result};

const KEPT_STDERR: usize = 2000;
/// How long to wait for a process to exit after it closes stdout, and for the rest of its stderr.
const GRACE: Duration = Duration::from_secs(2);

/// Each running child's process group and scratch directory.
static RUNNING: Mutex<Vec<(u32, Option<PathBuf>)>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn end((group, scratch): &(u32, Option<PathBuf>)) {
    kill_group(*group);
    if let Some(scratch) = scratch {
        let _ = fs::remove_dir_all(scratch);
    }
}

fn end_children_on_signals() {
    let Ok(mut signals) = signal_hook::iterator::Signals::new([SIGINT, SIGTERM]) else { return };
    thread::spawn(move || {
        if let Some(signal) = signals.forever().next() {
            // Held until the process ends, so that no new child starts.
            let running = lock(&RUNNING);
            running.iter().for_each(end);
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    });
}

/// How a child's output is divided into messages.
#[derive(Clone, Copy)]
pub enum Framing {
    /// Lines of at most this many bytes. Blank ones are skipped.
    Lines(usize),
    Frames,
}

impl Framing {
    /// `None` at the end of the output, and `Some(None)` for a line that is too long.
    fn read(self, source: &mut impl BufRead) -> Option<Option<Vec<u8>>> {
        let Self::Lines(longest) = self else { return read_frame(source).ok().map(Some) };
        let mut line = Vec::new();
        while line.len() <= longest && line.trim_ascii().is_empty() {
            line.clear();
            source.by_ref().take(longest as u64 + 1).read_until(b'\n', &mut line).ok().filter(|&length| length > 0)?;
        }
        Some(Some(line).filter(|line| line.len() <= longest))
    }
}

pub struct Child {
    process: SharedChild,
    name: &'static str,
    timeout: Duration,
    input: Option<Sender<Vec<u8>>>,
    /// `None` stands for a line that exceeds the length limit.
    output: Receiver<Option<Vec<u8>>>,
    stderr: Arc<Mutex<VecDeque<u8>>>,
    stderr_open: Receiver<()>,
    watchdog: Option<std::process::Child>,
}

impl Child {
    /// `scratch` is removed when the child ends.
    pub fn spawn(
        name: &'static str,
        mut command: Command,
        scratch: Option<PathBuf>,
        timeout: Duration,
        framing: Framing,
    ) -> io::Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(end_children_on_signals);
        let mut running = lock(&RUNNING);
        // The child gets its own process group, so that anything it starts is killed with it.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let process = SharedChild::spawn(&mut command)?;
        running.push((process.id(), scratch));
        let ((mut stdin, stdout), mut stderr) =
            process.take_stdin().zip(process.take_stdout()).zip(process.take_stderr()).expect("all are piped");

        let (input, pieces) = mpsc::channel::<Vec<u8>>();
        thread::spawn(move || pieces.into_iter().try_for_each(|bytes| stdin.write_all(&bytes)));

        let (messages, output) = mpsc::sync_channel(1);
        thread::spawn(move || {
            let mut stdout = BufReader::new(stdout);
            std::iter::from_fn(|| framing.read(&mut stdout)).try_for_each(|message| messages.send(message))
        });

        let (tail, (open, stderr_open)) = (Arc::new(Mutex::new(VecDeque::new())), mpsc::channel());
        let kept = Arc::clone(&tail);
        thread::spawn(move || {
            let (_open, mut block) = (open, [0; 4096]);
            while let Ok(length @ 1..) = stderr.read(&mut block) {
                let mut kept = lock(&kept);
                kept.extend(&block[..length]);
                let excess = kept.len().saturating_sub(KEPT_STDERR);
                kept.drain(..excess);
            }
        });
        Ok(Self { process, name, timeout, input: Some(input), output, stderr: tail, stderr_open, watchdog: None })
    }

    /// Kills the child's group even if driftgate gets SIGKILL: a shell in that group waits for our pipe to close.
    pub fn kill_with_parent(mut self) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "read _; kill -KILL 0"]).process_group(self.process.id() as i32);
        self.watchdog = Some(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        Ok(self)
    }

    /// Never blocks. If the child has died, the next `receive` reports it.
    pub fn send(&self, bytes: Vec<u8>) {
        let _ = self.input.as_ref().map(|input| input.send(bytes));
    }

    pub fn receive(&mut self) -> Result<Vec<u8>> {
        self.next_message(self.timeout)?.ok_or_else(|| self.exit_failure())
    }

    /// Closes the child's stdin, and returns its next line of output, if there is one.
    pub fn finish(&mut self) -> Option<Vec<u8>> {
        self.input = None;
        self.next_message(GRACE).ok().flatten()
    }

    fn next_message(&mut self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let name = self.name;
        let failure = match self.output.recv_timeout(timeout) {
            Ok(Some(message)) => return Ok(Some(message)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Ok(None) => Failure::could_not_run(
                format!("{name} wrote a line that exceeds the length limit"),
                "write one reply per line to stdout, and send logs to stderr",
            ),
            Err(RecvTimeoutError::Timeout) => Failure::could_not_run(
                format!("{name} timed out: it made no progress for {} s, and was killed", timeout.as_secs_f64()),
                "check the host's load and its driver; raise --timeout if it is only slow",
            )
            .of_kind(ProblemKind::Timeout),
        };
        Err(failure.with_detail(&self.stderr_tail()))
    }

    /// `None` if it is still running after a short wait.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + GRACE;
        let _ = self.stderr_open.recv_timeout(GRACE);
        self.process.wait_deadline(deadline).ok().flatten()
    }

    fn exit_failure(&mut self) -> Failure {
        let status = self.exit_status();
        let how = match (status.and_then(|status| status.signal()), status.and_then(|status| status.code())) {
            (Some(libc::SIGKILL), _) => "was killed (signal 9)".to_owned(),
            (Some(signal), _) => format!("crashed (signal {signal})"),
            (_, Some(code)) => format!("exited with status {code} before answering"),
            _ => "closed its output before answering".to_owned(),
        };
        let next = match status.map(|status| status.signal()) {
            Some(Some(libc::SIGKILL)) => "check whether the host ran out of memory",
            Some(Some(_)) => "see its stderr above; `driftgate doctor` tests the device without this model",
            Some(None) => "see its stderr above, and run it by hand",
            None => "run it by hand",
        };
        let failure = Failure::could_not_run(format!("{} {how}", self.name), next);
        failure.of_kind(ProblemKind::Crash).with_detail(&self.stderr_tail())
    }

    pub fn stderr_tail(&self) -> String {
        String::from_utf8_lossy(lock(&self.stderr).make_contiguous()).into_owned()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let group = self.process.id();
        lock(&RUNNING).extract_if(.., |(running, _)| *running == group).for_each(|child| end(&child));
        self.watchdog.iter_mut().for_each(|watchdog| _ = watchdog.wait());
        // A process stuck in a driver ignores even SIGKILL, so the wait is bounded.
        let _ = self.process.wait_timeout(GRACE);
    }
}
