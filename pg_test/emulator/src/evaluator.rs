//! The Python processes that run GoogleSQL, and the pipe to each.
//!
//! A message in either direction is one line of JSON whose `size` says how many bytes follow it.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use parking_lot::Mutex;
use serde_json::{Value as Json, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::{Semaphore, SemaphorePermit};

/// More than one, so that a slow query does not hold up the analysis of a view.
const MAX_PROCESSES: usize = 4;

/// Each after those that it imports.
const MODULES: [(&str, &str); 11] = [
    ("googlesql", include_str!("../python/googlesql.py")),
    ("trees", include_str!("../python/trees.py")),
    ("pipe", include_str!("../python/pipe.py")),
    ("statements", include_str!("../python/statements.py")),
    ("plans", include_str!("../python/plans.py")),
    ("pruning", include_str!("../python/pruning.py")),
    ("billing", include_str!("../python/billing.py")),
    ("definitions", include_str!("../python/definitions.py")),
    ("matching", include_str!("../python/matching.py")),
    ("mutations", include_str!("../python/mutations.py")),
    ("worker", include_str!("../python/worker.py")),
];

/// The modules go in the environment, so the binary needs no file beside it.
const BOOTSTRAP: &str = "\
import os, sys, types
for name in sys.argv[2:]:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(os.environ['SOURCE_' + name], name + '.py', 'exec'), module.__dict__)
module.main(sys.argv[1])";

pub struct Evaluator {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Evaluator {
    pub async fn send(&mut self, mut header: Json, bytes: &[u8]) -> io::Result<()> {
        header["size"] = json!(bytes.len());
        self.input.write_all(format!("{header}\n").as_bytes()).await?;
        self.input.write_all(bytes).await
    }

    pub async fn receive(&mut self) -> io::Result<(Json, Vec<u8>)> {
        let mut line = String::new();
        if self.output.read_line(&mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let header: Json = serde_json::from_str(&line)?;
        let mut bytes = vec![0; header["size"].as_u64().unwrap_or(0) as usize];
        self.output.read_exact(&mut bytes).await?;
        Ok((header, bytes))
    }
}

pub struct Evaluators {
    python: PathBuf,
    cache: PathBuf,
    idle: Mutex<Vec<Evaluator>>,
    permits: Semaphore,
}

impl Evaluators {
    /// Starts the first process, which loads in the background.
    pub fn start(python: PathBuf, cache: PathBuf) -> io::Result<Self> {
        let pool = Self { python, cache, idle: Mutex::default(), permits: Semaphore::new(MAX_PROCESSES) };
        pool.give_back(pool.spawn()?);
        Ok(pool)
    }

    fn spawn(&self) -> io::Result<Evaluator> {
        let mut process = Command::new(&self.python)
            .args(["-I", "-c", BOOTSTRAP])
            .arg(&self.cache)
            .args(MODULES.map(|(name, _)| name))
            .envs(MODULES.map(|(name, source)| (format!("SOURCE_{name}"), source)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot start {}: {error}", self.python.display())))?;
        let (input, output) =
            process.stdin.take().zip(process.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Evaluator { process, input, output: BufReader::new(output) })
    }

    /// Dropping the evaluator ends it, which is right for one that was left in the middle of a statement.
    pub async fn take(&self) -> io::Result<(Evaluator, SemaphorePermit<'_>)> {
        let permit = self.permits.acquire().await.map_err(io::Error::other)?;
        let mut idle = self.idle.lock();
        idle.retain_mut(|evaluator| matches!(evaluator.process.try_wait(), Ok(None)));
        Ok((idle.pop().map_or_else(|| self.spawn(), Ok)?, permit))
    }

    pub fn give_back(&self, evaluator: Evaluator) {
        self.idle.lock().push(evaluator);
    }
}
