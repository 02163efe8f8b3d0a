//! What a sink keeps about each open call.

use crate::CallId;

/// A map from open calls, which needs no hashing and grows only with how many are open at once.
pub struct PerCall<T> {
    /// By [`CallId::index`], each with the number of its call.
    entries: Vec<Option<(u64, T)>>,
}

impl<T> Default for PerCall<T> {
    fn default() -> Self {
        PerCall { entries: Vec::new() }
    }
}

impl<T> PerCall<T> {
    /// Keeps `value` for a call that begins. May give back that of a call that will get no end.
    #[inline(always)]
    pub fn insert(&mut self, call: CallId, value: T) -> Option<T> {
        let index = call.index as usize;
        if index >= self.entries.len() {
            self.grow_to(index);
        }
        self.entries[index].replace((call.number, value)).map(|(_, unended)| unended)
    }

    #[cold]
    fn grow_to(&mut self, index: usize) {
        self.entries.resize_with(index + 1, || None);
    }

    /// What is kept for a call, unless it has been removed.
    #[inline(always)]
    pub fn get_mut(&mut self, call: CallId) -> Option<&mut T> {
        let (number, value) = self.entries.get_mut(call.index as usize)?.as_mut()?;
        (*number == call.number).then_some(value)
    }

    /// Takes what is kept for a call.
    #[inline(always)]
    pub fn remove(&mut self, call: CallId) -> Option<T> {
        let entry = self.entries.get_mut(call.index as usize)?;
        entry.take_if(|(number, _)| *number == call.number).map(|(_, value)| value)
    }

    /// Takes all that is left.
    pub fn drain(&mut self) -> impl Iterator<Item = T> {
        self.entries.drain(..).flatten().map(|(_, value)| value)
    }
}
