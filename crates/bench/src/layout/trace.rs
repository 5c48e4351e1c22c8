//! Finds which functions a child process runs, with a breakpoint on each that fires once.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::measure::time_command;

/// `int3`.
const BREAKPOINT: [u8; 1] = [0xcc];

struct Function {
    name: String,
    first_byte: [u8; 1],
}

/// Only the thread that spawned the process can attach to it and follow it.
pub struct Trace {
    process: Pid,
    memory: File,
    functions: HashMap<u64, Function>,
    reached: Mutex<Vec<String>>,
}

#[expect(unsafe_code, reason = "only a child itself can ask to be traced from its start")]
pub fn stopping_at_start(command: &mut Command) -> &mut Command {
    // SAFETY: between the fork and the exec, this makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) }
}

impl Trace {
    pub fn attach(process: u32, binary: &Path) -> Result<Self> {
        let folder = Path::new("/proc").join(process.to_string());
        let process = Pid::from_raw(process.cast_signed());
        waitpid(process, None)?;
        ptrace::setoptions(process, Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_EXITKILL)?;
        let memory = File::options().read(true).write(true).open(folder.join("mem"))?;
        let maps = fs::read_to_string(folder.join("maps"))?;
        let base = u64::from_str_radix(maps.split('-').next().context("nothing is mapped")?, 16)?;

        let mut functions = HashMap::new();
        let (_, symbols) = time_command(Command::new("nm").arg("--print-size").arg(binary))?;
        for symbol in symbols.lines() {
            if let [offset, _size, "t" | "T", name] = *Vec::from_iter(symbol.split(' ')) {
                let (address, mut first_byte) = (base + u64::from_str_radix(offset, 16)?, [0]);
                memory.read_exact_at(&mut first_byte, address)?;
                functions.insert(address, Function { name: name.to_owned(), first_byte });
            }
        }
        let trace = Self { process, memory, functions, reached: Mutex::default() };
        trace.begin_again()?;
        Ok(trace)
    }

    /// Gives the functions that have run since the last time, in order.
    pub fn begin_again(&self) -> Result<Vec<String>> {
        let reached = std::mem::take(&mut *self.reached.lock());
        self.functions.keys().try_for_each(|&at| self.memory.write_all_at(&BREAKPOINT, at))?;
        Ok(reached)
    }

    /// Lets the process run until it ends.
    pub fn follow(&self) -> Result<()> {
        ptrace::cont(self.process, None)?;
        loop {
            let resumed = match waitpid(None, Some(WaitPidFlag::__WALL)) {
                Ok(WaitStatus::Stopped(thread, Signal::SIGTRAP)) => self.pass_breakpoint(thread),
                // Both ends of starting a thread.
                Ok(
                    WaitStatus::PtraceEvent(thread, ..)
                    | WaitStatus::Stopped(thread, Signal::SIGSTOP),
                ) => ptrace::cont(thread, None),
                Ok(WaitStatus::Stopped(thread, signal)) => ptrace::cont(thread, signal),
                Err(Errno::ECHILD) => return Ok(()),
                ended => ended.map(drop),
            };
            // A thread can be killed while it is stopped.
            if resumed.is_err_and(|error| error != Errno::ESRCH) {
                kill(self.process, Signal::SIGKILL)?;
                return resumed.context("cannot trace belay");
            }
        }
    }

    fn pass_breakpoint(&self, thread: Pid) -> nix::Result<()> {
        let mut registers = ptrace::getregs(thread)?;
        registers.rip -= BREAKPOINT.len() as u64;
        let function = self.functions.get(&registers.rip).ok_or(Errno::EFAULT)?;
        self.memory.write_all_at(&function.first_byte, registers.rip).or(Err(Errno::ESRCH))?;
        self.reached.lock().push(function.name.clone());
        ptrace::setregs(thread, registers)?;
        ptrace::cont(thread, None)
    }
}
