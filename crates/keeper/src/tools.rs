//! What all the spaces share.

use std::io;

use callscope_sys::signals::Signals;

use crate::arch::{self, Stepper};
use crate::link::Link;
use crate::pools::Pools;
use crate::protocol::{Config, Event};

pub struct Tools {
    pub link: Link,
    /// `SIGCHLD`.
    pub signals: Signals,
    pub config: Config,
    pub pools: Pools,
    pub stepper: Stepper,
    /// How many crashes have been reported.
    pub crashes: u32,
}

impl Tools {
    /// On failure, tells the front end why.
    pub fn new(mut link: Link) -> Option<Tools> {
        let rest = || {
            let stepper = arch::new_stepper().map_err(|error| {
                io::Error::other(format!(
                    "it may not generate code, as it must to keep signals out of stubs: {error}"
                ))
            })?;
            io::Result::Ok((Signals::catch(&[libc::SIGCHLD])?, Pools::new()?, stepper))
        };
        match rest() {
            Ok((signals, pools, stepper)) => {
                Some(Tools { link, signals, config: Config::default(), pools, stepper, crashes: 0 })
            }
            Err(error) => {
                link.tell(&Event::Refused(format!("the keeper process cannot start: {error}")));
                None
            }
        }
    }
}
