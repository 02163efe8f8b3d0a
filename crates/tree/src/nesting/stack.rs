//! The open frames of one stack, and what their addresses say about another address.

use callscope_model::{FunctionId, Nanos};

/// Two addresses this close are on the same stack: no stack is small enough to end between them.
pub(crate) const NEAR: u64 = 1 << 10;
/// Two addresses this far apart are taken to be on different stacks.
pub(crate) const FAR: u64 = 4 << 20;

#[derive(Clone, Copy, Default)]
pub(super) struct Frame {
    pub sp: u64,
    /// As recorded, so that the entry can be recognised if it is given again.
    pub time: Nanos,
    /// Zero if it is not known.
    pub return_address: u64,
    pub function: Option<FunctionId>,
    /// An interpreter's frame has one, which falls as frames nest. Zero for any other.
    pub key: u32,
    pub library: bool,
    /// It has jumped to another function, which will return for it.
    pub tailed: bool,
    /// It is about to jump to its own first byte.
    pub looping: bool,
    /// Records were lost since it began, so a return at its address may be a later call's.
    pub unsure: bool,
    /// Its probes have been taken out, so it ends as soon as it is the innermost.
    pub withdrawn: bool,
}

impl Frame {
    /// Whether a return of any function at its address ends it.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.library || self.tailed
    }
}

#[derive(Default)]
pub(super) struct Stack {
    /// The id of its lane.
    pub lane: u64,
    /// Outermost first, so the stack pointers never rise.
    pub frames: Vec<Frame>,
    /// The kernel frames that are open inside the innermost of `frames`.
    pub kernel: Vec<Frame>,
    /// An address on this stack, for when it has no frames.
    pub home: u64,
    /// It has been suspended, or a jump has landed on it. A jump away from it is then a switch
    /// between coroutines, and not the end of its frames.
    pub resumable: bool,
}

impl Stack {
    /// The innermost address known.
    #[inline]
    pub fn top(&self) -> u64 {
        self.frames.last().map_or(self.home, |frame| frame.sp)
    }

    /// How many frames are at or above `sp`.
    pub fn count_from(&self, sp: u64) -> usize {
        self.frames.partition_point(|frame| frame.sp >= sp)
    }

    /// The innermost frame at exactly `sp`.
    pub fn frame_at(&self, sp: u64) -> Option<&Frame> {
        self.frames[..self.count_from(sp)].last().filter(|frame| frame.sp == sp)
    }

    /// Whether code that runs at `sp` must be on this stack: it is just inside the innermost
    /// frame, or it would overwrite a frame.
    pub fn holds(&self, sp: u64) -> bool {
        let overwritten = self.frames.get(self.frames.partition_point(|frame| frame.sp > sp));
        overwritten.map_or(self.top(), |frame| frame.sp).abs_diff(sp) <= NEAR
    }

    /// How far `sp` is inside the innermost frame, if a large frame could explain that.
    pub fn reach(&self, sp: u64) -> Option<u64> {
        let gap = match self.frames.last() {
            Some(top) => top.sp.checked_sub(sp)?,
            None => self.home.abs_diff(sp),
        };
        (gap < FAR).then_some(gap)
    }

    /// How far `sp` is from the addresses that the frames span, if it could be on this stack.
    pub fn distance(&self, sp: u64) -> Option<u64> {
        let bottom = self.frames.first().map_or(self.home, |frame| frame.sp);
        let distance = sp.clamp(self.top(), bottom).abs_diff(sp);
        (distance < FAR).then_some(distance)
    }

    /// Notes that records are missing. Kernel frames stay sure, as their engine drops whole calls.
    pub fn doubt(&mut self) {
        for frame in self.frames.iter_mut().rev().take_while(|frame| !frame.unsure) {
            frame.unsure = true;
        }
    }
}
