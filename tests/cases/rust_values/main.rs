//! Every argument escapes through `black_box`, so that the optimiser keeps all of it.
#![allow(dead_code)]
use std::hint::black_box as keep;

#[derive(Clone, Copy, Debug)]
enum Level { Low, High }
#[derive(Clone, Copy, Debug)]
struct Point { x: i32, y: i32 }
#[derive(Debug)]
enum Shape { Empty, Circle(f64), Label { text: String, at: Point } }
struct Counter { count: u64 }

impl Counter {
    #[inline(never)]
    fn add(&mut self, step: u64) -> u64 {
        keep(&mut *self).count += step;
        self.count
    }
}

#[inline(never)]
fn t_text(text: &str, letter: char) -> &str {
    keep(text.trim_start_matches(letter))
}
#[inline(never)]
fn t_string(mut owned: String, borrowed: &String) -> String {
    owned.push_str(keep::<&String>(borrowed));
    keep(owned)
}
#[inline(never)]
fn t_slices(numbers: &[i16], words: &[&str]) -> Vec<i16> {
    keep(words);
    numbers.iter().map(|n| -n).collect()
}
#[inline(never)]
fn t_vec(words: Vec<String>) -> usize {
    keep(words).len()
}
#[inline(never)]
fn t_option(number: Option<u32>, text: Option<&str>) -> Option<u8> {
    keep(text);
    keep(number).map(|n| n as u8)
}
#[inline(never)]
fn t_result(input: Result<u32, u8>) -> Result<u64, String> {
    keep(input).map(u64::from).map_err(|code| format!("code {code}"))
}
#[inline(never)]
fn t_enum(level: Level, shape: Shape) -> Level {
    keep(shape);
    keep(level)
}
#[inline(never)]
fn t_struct(point: Point, pair: (f32, bool)) -> Point {
    keep(pair);
    keep(Point { x: point.y, y: point.x })
}
#[inline(never)]
fn t_wide(n: u128, small: i8) -> (u64, f64) {
    keep(((n >> 64) as u64 + n as u64, f64::from(small)))
}
#[inline(never)]
fn t_generic<T>(value: T) -> T {
    keep(value)
}

fn main() {
    println!("{}", keep(Counter { count: 40 }).add(keep(2)));
    println!("{}", t_text(keep("žžluť"), keep('ž')));
    println!("{}", t_string(keep("one ".into()), keep(&"two".into())));
    println!("{:?}", t_slices(keep(&[1, -2, 3]), keep(&["a", "", "bc"])));
    println!("{}", t_vec(keep(vec!["x".into(), "yz".into()])));
    println!("{:?}", t_option(keep(Some(7)), keep(None)));
    println!("{:?}", t_option(keep(None), keep(Some("text"))));
    println!("{:?}", t_result(keep(Ok(5))));
    println!("{:?}", t_result(keep(Err(9))));
    println!("{:?}", t_enum(keep(Level::Low), keep(Shape::Empty)));
    println!("{:?}", t_enum(keep(Level::High), keep(Shape::Circle(0.5))));
    let label = Shape::Label { text: "here".into(), at: Point { x: 1, y: -2 } };
    println!("{:?}", t_enum(keep(Level::High), keep(label)));
    println!("{:?}", t_struct(keep(Point { x: 3, y: -4 }), keep((1.5, true))));
    println!("{:?}", t_wide(keep((1 << 64) + 2), keep(-3)));
    println!("{:?}", t_generic(keep([1u8, 2, 3, 4])));
}
