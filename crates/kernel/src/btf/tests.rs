use callscope_model::{Encoding, TypeSource};
use proptest::prelude::*;

use super::*;

const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const FLAG: u32 = 1 << 7;

#[derive(Default)]
struct Assembler {
    words: Vec<u32>,
    strings: Vec<u8>,
    base_strings: usize,
}

impl Assembler {
    fn name(&mut self, name: &str) -> u32 {
        let offset = self.base_strings + self.strings.len();
        self.strings.extend(name.bytes().chain([0]));
        offset as u32
    }

    fn add(&mut self, name: &str, kind: u32, count: u32, size_or_type: u32, trailer: &[u32]) {
        let name = self.name(name);
        self.words.extend([name, kind << 24 | count, size_or_type].iter().chain(trailer));
    }

    fn bytes(&self) -> Vec<u8> {
        let size = 4 * self.words.len() as u32;
        let header = [0x1eb9f, 24, 0, size, size, self.strings.len() as u32];
        let words = header.iter().chain(&self.words).flat_map(|word| word.to_le_bytes());
        words.chain(self.strings.iter().copied()).collect()
    }
}

fn base() -> Assembler {
    let mut btf = Assembler::default();
    let [none, mode, count, down] = ["", "mode", "count", "DOWN"].map(|name| btf.name(name));
    btf.add("int", INT, 0, 4, &[1 << 24 | 32]);
    btf.add("inode", STRUCT | FLAG, 2, 8, &[mode, 1, 3 << 24 | 5, none, 1, 32]);
    btf.add("", PROTOTYPE, 2, 1, &[count, 1, none, 0]);
    btf.add("log", FUNCTION, 0, 3, &[]);
    btf.add("show", FUNCTION, 0, 3, &[]);
    btf.add("show", FUNCTION, 0, 3, &[]);
    btf.add("state", ENUM | FLAG, 1, 4, &[down, -2i32 as u32]);
    btf.add("", ARRAY, 0, 0, &[1, 1, 3]);
    btf.add("", ARRAY, 0, 0, &[8, 1, 2]);
    btf
}

fn parsed() -> Btf {
    Btf::parse(base().bytes(), None).unwrap()
}

#[test]
fn a_prototype_has_names_and_knows_it_is_variadic() {
    let parameters = vec![("count".into(), TypeId(1))];
    let expected = Prototype { parameters, result: TypeId(1), variadic: true };
    assert_eq!(parsed().prototype("log"), Some(expected));
    let int = Type::Base { name: "int".into(), size: 4, encoding: Encoding::Signed };
    assert_eq!(*parsed().get(TypeId(1)), int);
}

#[test]
fn a_name_that_two_functions_share_has_no_prototype() {
    assert_eq!(parsed().prototype("show"), None);
}

#[test]
fn bitfields_enumerators_and_dimensions_are_decoded() {
    let btf = parsed();
    let Type::Aggregate(inode) = &*btf.get(btf.find("struct inode").unwrap()) else { panic!() };
    let members: Vec<_> =
        inode.members.iter().map(|m| (m.name.as_deref(), m.bit_offset, m.bit_size)).collect();
    assert_eq!(members, [(Some("mode"), 5, Some(3)), (None, 32, None)]);
    let Type::Enum { values, .. } = &*btf.get(btf.find("enum state").unwrap()) else { panic!() };
    assert_eq!(**values, [(-2i64 as u64, "DOWN".into())]);
    let counts = vec![Some(2), Some(3)];
    assert_eq!(*btf.get(TypeId(9)), Type::Array { element: TypeId(1), counts, vector: false });
}

#[test]
fn a_module_uses_the_types_and_strings_of_its_base_but_not_its_functions() {
    let mut module = Assembler { base_strings: base().strings.len(), ..Assembler::default() };
    let name_in_base = 1;
    module.add("inode", FORWARD, 0, 0, &[]);
    module.add("", POINTER, 0, 10, &[]);
    module.add("", PROTOTYPE, 1, 0, &[name_in_base, 11]);
    module.add("open", FUNCTION, 0, 12, &[]);
    let btf = Btf::parse(module.bytes(), Some(Arc::new(parsed()))).unwrap();

    assert_eq!(btf.prototype("open").unwrap().parameters, [("mode".into(), TypeId(11))]);
    assert_eq!(btf.prototype("log"), None);
    assert_eq!(btf.get(TypeId(10)), btf.get(TypeId(2)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_causes_no_panic(changes in prop::collection::vec((0..200usize, any::<u8>()), 1..6)) {
        let mut bytes = base().bytes();
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        if let Some(btf) = Btf::parse(bytes, None) {
            (0..12).for_each(|id| drop(btf.get(TypeId(id))));
            let _ = (btf.prototype("log"), btf.find("struct inode"));
        }
    }
}
