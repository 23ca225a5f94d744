//! Sends the commands that are ready at the same time in one pipeline.
//!
//! The connection would write each to its socket alone, and under load those writes cost more than the commands.
//! There is no timer, and no pipeline waits for the reply to another.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, ErrorKind, Pipeline, RedisResult, Value};
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;

/// A full pipeline goes at once, so that the server works on it while the next is filled.
const MAX_COMMANDS: usize = 16;
/// With fewer commands in flight, this process and the server would take turns to wait for each other.
const MIN_IN_FLIGHT: usize = 2 * MAX_COMMANDS;
/// A larger command is sent alone, to spare a copy of it.
const MAX_COMMAND_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Pipeliner {
    next: Arc<Mutex<Option<Batch>>>,
    /// Each command in flight holds a clone.
    in_flight: Arc<()>,
}

struct Batch {
    /// Only commands from this runtime join, so that a blocked runtime cannot hold up the renewals of another.
    runtime: runtime::Id,
    commands: Pipeline,
    replies: Vec<oneshot::Sender<RedisResult<Value>>>,
}

impl Pipeliner {
    /// The connection must lead to one server. The command may still be sent after this has been cancelled.
    pub(super) async fn send<C>(&self, command: &Cmd, connection: impl Fn() -> C) -> RedisResult<Value>
    where
        C: ConnectionLike + Send + 'static,
    {
        let in_flight = self.in_flight.clone();
        let is_worth_it = Arc::strong_count(&in_flight) > MIN_IN_FLIGHT && argument_bytes(command) <= MAX_COMMAND_BYTES;
        match is_worth_it.then(|| self.join_batch(command, &connection)).flatten() {
            Some(reply) => reply.await.unwrap_or_else(|_| Err((ErrorKind::Io, "the command got no reply").into())),
            None => connection().req_packed_command(command).await,
        }
    }

    fn join_batch<C>(&self, command: &Cmd, connection: impl Fn() -> C) -> Option<oneshot::Receiver<RedisResult<Value>>>
    where
        C: ConnectionLike + Send + 'static,
    {
        let runtime = Handle::try_current().ok()?;
        let (command, (reply, replied)) = (command.clone(), oneshot::channel());
        let mut next = self.next.lock();
        let batch = next.get_or_insert_with(|| Batch {
            runtime: runtime.id(),
            commands: Pipeline::with_capacity(MAX_COMMANDS),
            replies: Vec::with_capacity(MAX_COMMANDS),
        });
        if batch.runtime != runtime.id() {
            return None;
        }
        batch.commands.add_command(command);
        batch.replies.push(reply);
        let is_first = batch.replies.len() == 1;
        let full = next.take_if(|batch| batch.replies.len() == MAX_COMMANDS);
        drop(next);
        if let Some(full) = full {
            runtime.spawn(full.send(connection()));
        } else if is_first {
            runtime.spawn(send_soon(TakeOnDrop { next: Some(self.next.clone()), runtime: runtime.id() }, connection()));
        }
        Some(replied)
    }
}

fn argument_bytes(command: &Cmd) -> usize {
    command.args_iter().map(|argument| if let Arg::Simple(bytes) = argument { bytes.len() } else { 0 }).sum()
}

impl Batch {
    async fn send(mut self, mut connection: impl ConnectionLike) {
        let values = {
            let sent = connection.req_packed_commands(&self.commands, 0, self.replies.len());
            let all_have_given_up = async {
                for reply in &mut self.replies {
                    reply.closed().await;
                }
            };
            let Either::Left((values, _)) = select(sent, pin!(all_have_given_up)).await else { return };
            values
        };
        let replies = self.replies.into_iter();
        match values {
            Ok(values) => replies.zip(values).for_each(|(reply, value)| _ = reply.send(Ok(value))),
            Err(error) => replies.for_each(|reply| _ = reply.send(Err(error.clone()))),
        }
    }
}

async fn send_soon(mut next: TakeOnDrop, connection: impl ConnectionLike) {
    go_to_the_back_of_the_queue().await;
    if let Some(batch) = next.take() {
        batch.send(connection).await;
    }
}

/// Lets the tasks that are ready run first. After `yield_now`, no other thread could take this task from a blocked one.
async fn go_to_the_back_of_the_queue() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// The batch that is being filled. If its runtime shuts down first, its commands fail and the next can start.
struct TakeOnDrop {
    next: Option<Arc<Mutex<Option<Batch>>>>,
    runtime: runtime::Id,
}

impl TakeOnDrop {
    fn take(&mut self) -> Option<Batch> {
        self.next.take()?.lock().take_if(|batch| batch.runtime == self.runtime)
    }
}

impl Drop for TakeOnDrop {
    fn drop(&mut self) {
        self.take();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::{BoxFuture, join_all};
    use redis::RedisFuture;
    use tokio::runtime::{Builder, Runtime};

    use super::*;

    /// Answers each command with its own bytes, and notes the length of each pipeline. It never answers `STALL`.
    #[derive(Clone, Default)]
    struct Echo(Arc<Mutex<Vec<usize>>>);

    fn echo(command: &Cmd) -> Value {
        Value::BulkString(command.get_packed_command())
    }

    fn answer<T: Send + 'static>(stalls: bool, reply: T) -> RedisFuture<'static, T> {
        if stalls { std::future::pending().boxed() } else { async { Ok(reply) }.boxed() }
    }

    fn is_stall(command: &Cmd) -> bool {
        echo(command) == echo(&redis::cmd("STALL"))
    }

    impl ConnectionLike for Echo {
        fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
            answer(is_stall(command), echo(command))
        }

        fn req_packed_commands<'a>(&'a mut self, all: &'a Pipeline, _: usize, _: usize) -> RedisFuture<'a, Vec<Value>> {
            self.0.lock().push(all.len());
            answer(all.cmd_iter().any(is_stall), all.cmd_iter().map(echo).collect())
        }

        fn get_db(&self) -> i64 {
            0
        }
    }

    #[derive(Default)]
    struct Rig {
        pipeliner: Pipeliner,
        server: Echo,
    }

    impl Rig {
        /// Polls the call once, so that its command is in flight.
        fn start(&self, name: impl ToString) -> BoxFuture<'_, RedisResult<Value>> {
            let command = redis::cmd(&name.to_string());
            let mut call = async move { self.pipeliner.send(&command, || self.server.clone()).await }.boxed();
            (&mut call).now_or_never().map_or(call, |reply| async { reply }.boxed())
        }

        fn make_busy(&self) -> Vec<BoxFuture<'_, RedisResult<Value>>> {
            (1..MIN_IN_FLIGHT).map(|_| self.start("STALL")).collect()
        }
    }

    fn runtime() -> Runtime {
        Builder::new_current_thread().build().unwrap()
    }

    #[tokio::test]
    async fn commands_share_pipelines_only_under_load_and_each_gets_its_own_reply() {
        let rig = Rig::default();
        rig.start("alone").await.unwrap();
        let _busy = rig.make_busy();
        let replies = join_all((0..40).map(|number| rig.start(number)).collect::<Vec<_>>()).await;
        for (number, reply) in replies.into_iter().enumerate() {
            assert_eq!(reply.unwrap(), echo(&redis::cmd(&number.to_string())));
        }
        rig.server.0.lock().sort_unstable();
        assert_eq!(*rig.server.0.lock(), [8, 16, 16]);
    }

    #[tokio::test]
    async fn a_pipeline_that_nobody_waits_for_ends() {
        let rig = Rig::default();
        let _busy = rig.make_busy();
        let call = rig.start("STALL");
        while rig.server.0.lock().is_empty() {
            tokio::task::yield_now().await;
        }
        drop(call);
        tokio::task::yield_now().await;
        assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    }

    #[test]
    fn a_runtime_whose_batch_has_left_does_not_take_the_next() {
        let (rig, first, other) = (Rig::default(), runtime(), runtime());
        let _busy = rig.make_busy();
        let start_on = |runtime: &Runtime, count| {
            let _entered = runtime.enter();
            (0..count).map(|number| rig.start(number)).collect::<Vec<_>>()
        };
        let _full = start_on(&first, MAX_COMMANDS);
        let next = start_on(&other, 1).remove(0);
        drop(first);
        other.block_on(next).unwrap();
    }

    #[test]
    fn a_runtime_that_is_blocked_or_gone_holds_up_no_other() {
        let (rig, blocked, other) = (Rig::default(), runtime(), runtime());
        let _busy = rig.make_busy();
        let stuck = {
            let _entered = blocked.enter();
            rig.start("stuck")
        };
        other.block_on(async { rig.start("beside").await }).unwrap();
        assert!(rig.server.0.lock().is_empty());

        drop(blocked);
        assert!(other.block_on(stuck).unwrap_err().is_connection_dropped());
        other.block_on(async { rig.start("after").await }).unwrap();
        assert_eq!(*rig.server.0.lock(), [1]);
    }
}
