//! What waits to go to or from a stdio server. Each item counts against the server's actor.

use tokio::sync::mpsc;

use crate::model::memory::Reservation;

pub const PLACES: usize = 32;
/// A large item waits for a place for each this many bytes, and so for a nearly empty queue.
const PLACE_BYTES: usize = 128 << 10;

pub struct Sender<T>(mpsc::Sender<(T, Reservation)>);

pub struct Receiver<T> {
    items: mpsc::Receiver<(T, Reservation)>,
    /// Of the item that was taken last, which may still be in use.
    memory: Option<Reservation>,
}

pub struct Place<'a, T>(mpsc::Permit<'a, (T, Reservation)>);

pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let (sender, items) = mpsc::channel(PLACES);
    (Sender(sender), Receiver { items, memory: None })
}

fn places(bytes: usize) -> usize {
    (bytes / PLACE_BYTES).clamp(1, PLACES)
}

impl<T> Sender<T> {
    /// `None` if the receiver has gone.
    pub async fn place(&self, bytes: usize) -> Option<Place<'_, T>> {
        self.0.reserve_many(places(bytes)).await.ok()?.next().map(Place)
    }

    /// `None` if it would have to wait.
    pub fn place_now(&self, bytes: usize) -> Option<Place<'_, T>> {
        self.0.try_reserve_many(places(bytes)).ok()?.next().map(Place)
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Place<'_, T> {
    pub fn send(self, item: T, memory: Reservation) {
        self.0.send((item, memory));
    }
}

impl<T> Receiver<T> {
    pub async fn recv(&mut self) -> Option<T> {
        self.memory = None;
        let (item, memory) = self.items.recv().await?;
        self.memory = Some(memory);
        Some(item)
    }
}
