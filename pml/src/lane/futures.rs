//! A lane's waits as futures. Each awaits the moment at which its blocking form returns at once, so
//! dropping one changes nothing.

use bytemuck::Pod;

use super::pair::Lane;
use crate::engine::Engine;
use crate::engine::diag::report::Awaited;
use crate::remote::End;
use crate::{Communicator, Result};

/// Awaits the offer of an end's other end, or the reason why none will come.
async fn offer(communicator: &Communicator, end: &End) {
    let check = |engine: &mut Engine| {
        engine.note_wait(Awaited::RemoteEnd(end.channel));
        engine.rma().remote_end(end.channel).map(drop)
    };
    communicator.until(check).await;
}

impl<T: Pod> Lane<T> {
    async fn meet_receiver_async(&mut self) -> Result<()> {
        if let Some(sender) = self.sender.as_ref().filter(|half| half.remote.is_none()) {
            offer(&self.communicator, &sender.end).await;
            self.meet_receiver(None)?;
        }
        Ok(())
    }

    async fn meet_sender_async(&mut self) -> Result<()> {
        if let Some(receiver) = self.receiver.as_ref().filter(|half| half.remote.is_none()) {
            offer(&self.communicator, &receiver.end).await;
            self.meet_sender(None)?;
        }
        Ok(())
    }

    /// As [`connect`](Self::connect), as a future.
    pub async fn connect_async(&mut self) -> Result<()> {
        self.meet_receiver_async().await?;
        self.meet_sender_async().await
    }

    /// As [`acquire`](Self::acquire), as a future.
    pub async fn acquire_async(&mut self) -> Result<&mut [T]> {
        self.meet_receiver_async().await?;
        if let Some(sender) = &mut self.sender {
            let check = |engine: &mut Engine| match sender.has_room() {
                true => Some(Ok(())),
                false => sender.poll(engine),
            };
            self.communicator.until(check).await?;
        }
        self.acquire()
    }

    /// As [`receive`](Self::receive), as a future.
    pub async fn receive_async(&mut self) -> Result<&[T]> {
        self.meet_sender_async().await?;
        if let Some(receiver) = &self.receiver {
            let check = |engine: &mut Engine| receiver.watchdog(engine);
            self.communicator.until(check).await?;
        }
        self.receive()
    }

    /// As [`flush`](Self::flush), as a future.
    pub async fn flush_async(&mut self) -> Result<()> {
        let check =
            |engine: &mut Engine| (self.is_drained(engine) || engine.is_closing()).then_some(());
        self.communicator.until(check).await;
        self.flush()
    }
}
