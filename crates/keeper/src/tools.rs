//! What all the spaces share.

use std::io;

use callscope_sys::signals::Signals;

use crate::arch::{self, Stepper};
use crate::link::Link;
use crate::pools::Pools;
use crate::protocol::Config;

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
    /// On failure, gives the link back so that the front end can be told.
    pub fn new(link: Link) -> Result<Tools, (Link, io::Error)> {
        let rest = || {
            let stepper = arch::new_stepper().map_err(|error| {
                io::Error::other(format!(
                    "it may not generate code, as it must to keep signals out of stubs: {error}"
                ))
            })?;
            Ok((Signals::catch(&[libc::SIGCHLD])?, Pools::new()?, stepper))
        };
        match rest() {
            Ok((signals, pools, stepper)) => {
                Ok(Tools { link, signals, config: Config::default(), pools, stepper, crashes: 0 })
            }
            Err(error) => Err((link, error)),
        }
    }
}
