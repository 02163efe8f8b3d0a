//! The rows of one thread across all blocks, with some calls folded.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use callscope_model::{Nanos, Thread};
use callscope_recording::{Block, Error, Reader};
use rustc_hash::FxHashMap;

use crate::page::{CallKey, Content, End, Node, Page};
use crate::selected::Selected;
use crate::survey::{Bookmark, Survey};

/// How many nodes the cached pages may hold together, besides the newest page.
const CACHED_NODES: usize = 300_000;
/// While the survey has not yet said where a thread is, one step reads no more records than this.
const RECORDS_A_STEP: usize = 300_000;
/// What reading and keeping a page costs beyond its records, in records.
const PAGE_COST: usize = 2_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Down,
    Up,
}

/// A node, and the page that keeps it.
#[derive(Clone)]
pub struct Row {
    pub page: Rc<Page>,
    pub block: usize,
    pub index: usize,
}

impl Row {
    pub fn node(&self) -> &Node {
        &self.page.nodes[self.index]
    }

    /// Outwards. Those that began in earlier blocks are carried nodes.
    pub fn ancestors(&self) -> impl Iterator<Item = &Node> {
        let parent = |node: &Node| node.parent.map(|index| &self.page.nodes[index]);
        std::iter::successors(parent(self.node()), move |node| parent(node))
    }
}

struct Cached {
    block: usize,
    page: Rc<Page>,
    /// The indexes of the nodes that show, under the present thread and folds.
    visible: OnceCell<Rc<[usize]>>,
}

#[derive(Default)]
struct Folds {
    /// How many levels show, where the user has not said otherwise.
    levels: Option<u32>,
    chosen: FxHashMap<CallKey, bool>,
}

impl Folds {
    fn is_folded(&self, node: &Node) -> bool {
        let chosen = || node.call().and_then(|call| self.chosen.get(&call.key).copied());
        (node.has_children || node.open_call().is_some())
            && chosen().unwrap_or(self.levels.is_some_and(|levels| node.depth + 1 >= levels))
    }
}

/// The times and the size of a block.
#[derive(Clone, Copy)]
struct Extent {
    first: Nanos,
    last: Nanos,
    records: usize,
}

pub struct Browser {
    /// `None` if there is one page, which is in the cache.
    reader: Option<Arc<Reader>>,
    blocks: Rc<[Extent]>,
    pub survey: Survey,
    /// The most recently used last.
    cache: VecDeque<Cached>,
    /// `None` until there has been a row to take it from.
    thread: Option<Thread>,
    folds: Folds,
}

impl Browser {
    pub fn new(reader: Arc<Reader>) -> Result<Browser, Error> {
        // A recording that cannot be read at all is reported before the terminal is taken over.
        Page::read(&reader, 0)?;
        let survey = Survey::start(reader.clone());
        let extent =
            |it: &Block| Extent { first: it.first, last: it.last, records: it.records as usize };
        Ok(Browser {
            blocks: reader.blocks().iter().map(extent).collect(),
            reader: Some(reader),
            survey,
            cache: VecDeque::new(),
            thread: None,
            folds: Folds::default(),
        })
    }

    pub fn of_selected(Selected { page, survey }: Selected) -> Browser {
        Browser {
            reader: None,
            blocks: [Extent { first: Nanos(0), last: Nanos(u64::MAX), records: 0 }].into(),
            survey,
            cache: [Cached { block: 0, page: page.into(), visible: OnceCell::new() }].into(),
            thread: None,
            folds: Folds::default(),
        }
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub fn page(&mut self, block: usize) -> Rc<Page> {
        self.cached(block).page.clone()
    }

    fn cached(&mut self, block: usize) -> &Cached {
        let known = self.cache.iter().rposition(|cached| cached.block == block);
        let cached = known.and_then(|index| self.cache.remove(index)).unwrap_or_else(|| {
            let mut held: usize = self.cache.iter().map(Cached::weight).sum();
            while held > CACHED_NODES
                && let Some(oldest) = self.cache.pop_front()
            {
                held -= oldest.weight();
            }
            // The survey reports what cannot be read.
            let page = self.reader.as_ref().and_then(|reader| Page::read(reader, block).ok());
            let mut page = page.unwrap_or_default();
            let threads = &self.survey.findings.threads;
            page.give_rows_to_carried_calls(|thread| {
                threads.get(&thread).is_some_and(|known| known.blocks.first() == Some(&block))
            });
            Cached { block, page: page.into(), visible: OnceCell::new() }
        });
        self.cache.push_back_mut(cached)
    }

    fn visible(&mut self, block: usize) -> (Rc<Page>, Rc<[usize]>) {
        let page = self.page(block);
        let find = || {
            let mut hides_children: Vec<bool> = Vec::with_capacity(page.nodes.len());
            let shows = |(index, node): (usize, &Node)| {
                let hidden = node.parent.is_some_and(|parent| hides_children[parent]);
                hides_children.push(hidden || self.folds.is_folded(node));
                let is_ours = self.thread.is_none_or(|thread| thread == node.thread);
                (is_ours && !hidden && !node.carried).then_some(index)
            };
            page.nodes.iter().enumerate().filter_map(shows).collect()
        };
        let newest = self.cache.back().map(|cached| cached.visible.get_or_init(find).clone());
        (page, newest.unwrap_or_default())
    }

    fn forget_visible(&mut self) {
        self.cache.iter_mut().for_each(|cached| cached.visible = OnceCell::new());
    }

    pub fn show_thread(&mut self, thread: Thread) {
        self.thread = Some(thread);
        self.forget_visible();
    }

    pub fn is_folded(&self, node: &Node) -> bool {
        self.folds.is_folded(node)
    }

    /// A call that goes on past its block is taken to have some until the survey says otherwise.
    pub fn has_children(&self, node: &Node) -> bool {
        let leaves = &self.survey.findings.leaves;
        node.has_children || node.open_call().is_some_and(|call| !leaves.contains(&call.key))
    }

    pub fn set_folded(&mut self, node: &Node, folded: bool) {
        self.folds.chosen.extend(node.call().map(|call| (call.key, folded)));
        self.forget_visible();
    }

    /// Forgets every fold, and shows this many levels, or all.
    pub fn show_levels(&mut self, levels: Option<u32>) {
        self.folds = Folds { levels, ..Folds::default() };
        self.forget_visible();
    }

    /// Makes a row show, whatever its thread and the folds above it.
    pub fn reveal(&mut self, row: &Row) {
        for ancestor in row.ancestors().filter_map(Node::call) {
            self.folds.chosen.insert(ancestor.key, false);
        }
        self.show_thread(row.node().thread);
    }

    pub fn end_of<'a>(&'a self, node: &'a Node) -> Option<&'a End> {
        let call = node.call().filter(|call| !call.is_hit)?;
        call.end.as_ref().or_else(|| self.survey.findings.ends.get(&call.key))
    }

    /// Of a call or of a time off the CPU, if it is known.
    pub fn duration_of(&self, node: &Node) -> Option<Nanos> {
        match node.content {
            Content::OffCpu { duration, .. } => Some(duration),
            _ => self.end_of(node).map(|end| end.duration),
        }
    }

    /// The row of a call.
    pub fn find(&mut self, Bookmark { key, block }: Bookmark) -> Option<Row> {
        let start = key.start + self.page(block).origin;
        let blocks = self.blocks.clone();
        let spans = blocks.iter().map(|block| block.first..=block.last);
        let by_time = spans.enumerate().filter(|(_, span)| span.contains(&start));
        let mut candidates = [block].into_iter().chain(by_time.map(|(block, _)| block)).chain([0]);
        candidates.find_map(|block| {
            let page = self.page(block);
            let is_it =
                |node: &Node| !node.carried && node.call().is_some_and(|call| call.key == key);
            Some(Row { index: page.nodes.iter().position(is_it)?, page, block })
        })
    }

    /// The first row going down, or the last going up.
    pub fn edge(&mut self, direction: Direction) -> Option<Row> {
        self.first_beyond(None, direction)
    }

    pub fn step(&mut self, from: &Row, direction: Direction) -> Option<Row> {
        let (page, visible) = self.visible(from.block);
        let next = match direction {
            Direction::Down => visible.get(visible.partition_point(|index| *index <= from.index)),
            Direction::Up => visible[..visible.partition_point(|index| *index < from.index)].last(),
        };
        match next {
            Some(&index) => Some(Row { page, block: from.block, index }),
            None => self.first_beyond(Some(from.block), direction),
        }
    }

    fn first_beyond(&mut self, mut passed: Option<usize>, direction: Direction) -> Option<Row> {
        let mut records = 0;
        while records < RECORDS_A_STEP || self.survey.is_complete() {
            let block = self.next_block(passed, direction)?;
            let (page, visible) = self.visible(block);
            let first = if direction == Direction::Down { visible.first() } else { visible.last() };
            if let Some(&index) = first {
                return Some(Row { page, block, index });
            }
            records += self.blocks[block].records + PAGE_COST;
            passed = Some(block);
        }
        None
    }

    /// The next block that may have a row: one with events of the thread, and not wholly inside
    /// a folded call.
    fn next_block(&mut self, passed: Option<usize>, direction: Direction) -> Option<usize> {
        let page = passed.map(|block| self.page(block)).unwrap_or_default();
        // Other goroutines run on the thread while one is in a folded call.
        let folded = page.nodes.iter().filter(|node| {
            Some(node.thread) == self.thread
                && node.call().is_some_and(|call| call.goroutine.is_none())
                && (node.carried || node.open_call().is_some())
                && self.is_folded(node)
        });
        let start = |node: &Node| page.origin + node.time;
        let blocks = &self.blocks;
        let may_have =
            |block: &usize| self.thread.is_none_or(|thread| self.survey.may_have(*block, thread));
        if direction == Direction::Up {
            let until =
                folded.filter(|node| node.carried).map(start).min().unwrap_or(Nanos(u64::MAX));
            let earlier = (0..passed.unwrap_or(blocks.len())).rev();
            return earlier
                .filter(|block| *block == 0 || blocks[*block].first <= until)
                .find(may_have);
        }
        let end = |node: &Node| match self.end_of(node) {
            Some(end) => start(node) + end.duration,
            None if self.survey.is_complete() => Nanos(0),
            None => Nanos(u64::MAX),
        };
        let from =
            folded.filter(|node| node.open_call().is_some()).map(end).max().unwrap_or_default();
        let later = passed.map_or(0, |block| block + 1)..blocks.len();
        later.filter(|block| blocks[*block].last >= from).find(may_have)
    }
}

impl Cached {
    fn weight(&self) -> usize {
        self.page.nodes.len() + PAGE_COST
    }
}
