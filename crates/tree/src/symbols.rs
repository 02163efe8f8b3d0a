//! Names for run-time code addresses.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use callscope_model::{KERNEL_PID, Object, ObjectId};
use callscope_names::source_name;
use rustc_hash::FxHashMap;

/// A process that has ended may have called exec, or still have calls held back by a filter, so
/// its mappings are kept until this many more have ended.
const KEPT_AFTER_END: usize = 1024;

struct Mapping {
    range: Range<u64>,
    object: ObjectId,
    bias: u64,
}

#[derive(Default)]
pub(crate) struct Symbols {
    objects: FxHashMap<ObjectId, Arc<Object>>,
    mappings: FxHashMap<u32, Vec<Mapping>>,
    ended: VecDeque<u32>,
    /// Demangling is slow. The key is an object and the index of a symbol.
    names: FxHashMap<(ObjectId, usize), String>,
}

impl Symbols {
    pub fn add_object(&mut self, object: Arc<Object>) {
        let id = object.id;
        if self.objects.insert(id, object).is_some() {
            self.names.retain(|(object, _), _| *object != id);
        }
    }

    pub fn map(&mut self, pid: u32, object: ObjectId, bias: u64, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        self.ended.retain(|ended| *ended != pid);
        let mappings = self.mappings.entry(pid).or_default();
        mappings.retain(|old| old.range.end <= range.start || range.end <= old.range.start);
        mappings.push(Mapping { range, object, bias });
    }

    pub fn end_process(&mut self, pid: u32) {
        if pid != KERNEL_PID {
            self.ended.push_back(pid);
        }
        if self.ended.len() > KEPT_AFTER_END
            && let Some(oldest) = self.ended.pop_front()
        {
            self.mappings.remove(&oldest);
        }
    }

    /// The function that holds `address`, and the offset into it.
    pub fn name(&mut self, pid: u32, address: u64) -> Option<(String, u64)> {
        let mut mappings =
            [pid, KERNEL_PID].into_iter().flat_map(|pid| self.mappings.get(&pid)).flatten();
        let mapping = mappings.find(|mapping| mapping.range.contains(&address))?;
        let address = address.wrapping_sub(mapping.bias);
        let object = self.objects.get(&mapping.object)?;
        let after = object.symbols.partition_point(|symbol| symbol.address <= address);
        if let Some(index) = after.checked_sub(1) {
            let symbol = &object.symbols[index];
            let offset = address.wrapping_sub(symbol.address);
            if offset < u64::from(symbol.size.max(1)) {
                let name = self.names.entry((mapping.object, index));
                return Some((name.or_insert_with(|| source_name(&symbol.name)).clone(), offset));
            }
        }
        // Code with no symbol goes by its file and its address there, as a probe can write it.
        let file = object.path.rsplit('/').next().unwrap_or_default();
        let is_user_code = mapping.range.start >> 63 == 0 && address != 0;
        if is_user_code && !file.is_empty() { Some((file.to_owned(), address)) } else { None }
    }
}
