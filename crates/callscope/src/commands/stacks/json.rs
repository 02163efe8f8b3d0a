//! Threads as JSON, an object a line.

use callscope_model::Thread;
use callscope_report::{json_object, json_place, json_string};
use callscope_snapshot::{Frame, Mutex, ThreadStack, cycles};

pub fn threads(threads: &[ThreadStack]) -> Vec<u8> {
    let deadlocked = cycles(threads).concat();
    let mut out = Vec::new();
    for stack in threads {
        let Thread { pid, tid } = stack.thread;
        out.extend(format!(r#"{{"pid":{pid},"tid":{tid},"comm":"#).bytes());
        json_string(&mut out, &stack.comm);
        if let Some(mutex) = &stack.wants {
            push_mutex(&mut out, mutex);
        }
        if deadlocked.iter().any(|other| other.thread == stack.thread) {
            out.extend(br#","deadlocked":true"#);
        }
        out.extend(br#","frames":["#);
        for (index, frame) in stack.frames.iter().enumerate() {
            if index > 0 {
                out.push(b',');
            }
            push_frame(&mut out, frame);
        }
        out.extend(b"]}\n");
    }
    out
}

fn push_mutex(out: &mut Vec<u8>, Mutex { address, name, holder }: &Mutex) {
    out.extend(format!(r#","mutex":{{"address":"{address:#x}""#).bytes());
    if let Some(name) = name {
        out.extend(br#","name":"#);
        json_string(out, name);
    }
    out.push(b'}');
    if let Some(holder) = holder {
        out.extend(format!(r#","waits_for":{holder}"#).bytes());
    }
}

fn push_frame(out: &mut Vec<u8>, Frame { place, inlined, args }: &Frame) {
    out.extend(format!(r#"{{"pc":"{:#x}""#, place.pc).bytes());
    json_place(out, place);
    if *inlined {
        out.extend(br#","inlined":true"#);
    }
    out.extend(br#","args":"#);
    json_object(out, args.iter().flatten().map(|(name, value)| (&**name, value)));
    out.push(b'}');
}
