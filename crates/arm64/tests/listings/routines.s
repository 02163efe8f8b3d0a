       // ROUTINE readable
       // the page's number. Neither the first page nor the kernel's half is readable
0x000: ubfx x14, x14, #12, #44
0x004: cbz x14, 0x118
0x008: lsr x12, x14, #40
0x00c: cbnz x12, 0x118
       // the key: the epoch and the region's unmaps, over the address
0x010: ubfx x5, x14, #9, #8
0x014: mov x6, #0x777700000000
0x018: add x6, x6, x5, lsl #3
0x01c: ldr x6, [x6, #192]
0x020: ldr x12, [x16, #96]
0x024: add x6, x6, x12
0x028: lsr x5, x14, #6
0x02c: add x6, x5, x6, lsl #38
       // the entry of the cache
0x030: ubfx x5, x5, #0, #11
0x034: add x5, x16, x5, lsl #4
0x038: add x5, x5, #0x7, lsl #12
0x03c: add x5, x5, #0x340
0x040: ldr x12, [x5]
0x044: eor x12, x12, x6
0x048: cbz x12, 0x50
0x04c: stp x6, xzr, [x5]
0x050: ldr x6, [x5, #8]
0x054: lsr x12, x6, x14
0x058: tbnz w12, #0, 0x110
       // without the keeper, a page that went just after the test would be fatal
0x05c: mov x12, #0x777700000000
0x060: ldr x12, [x12, #8]
0x064: tbnz w12, #30, 0x118
       // without system calls the load is just tried
0x068: tbnz x17, #32, 0x110
0x06c: mov x12, #0x777700000000
0x070: ldr x12, [x12, #128]
0x074: cbnz x12, 0x110
0x078: mov x12, #0x1
0x07c: lsl x12, x12, x14
0x080: orr x6, x6, x12
       // a futex call that moves no waiter, and fails if the page cannot be read
0x084: mov x4, x15
0x088: lsl x14, x14, #12
0x08c: sub sp, sp, #0x40
0x090: str x0, [sp]
0x094: str x1, [sp, #8]
0x098: str x2, [sp, #16]
0x09c: str x3, [sp, #24]
0x0a0: str x4, [sp, #32]
0x0a4: str x5, [sp, #40]
0x0a8: str x8, [sp, #48]
0x0ac: mov x0, x14
0x0b0: mov x1, #0x84
0x0b4: mov x2, #0x0
0x0b8: mov x3, #0x0
0x0bc: mov x4, x14
0x0c0: mov x5, #0x0
0x0c4: mov x8, #0x62
0x0c8: str x8, [x16, #24]
0x0cc: svc #0x0
0x0d0: str xzr, [x16, #24]
0x0d4: mov x15, x0
0x0d8: ldr x0, [sp]
0x0dc: ldr x1, [sp, #8]
0x0e0: ldr x2, [sp, #16]
0x0e4: ldr x3, [sp, #24]
0x0e8: ldr x4, [sp, #32]
0x0ec: ldr x5, [sp, #40]
0x0f0: ldr x8, [sp, #48]
0x0f4: add sp, sp, #0x40
0x0f8: mov x14, x15
0x0fc: mov x15, x4
0x100: cbz x14, 0x10c
0x104: add x14, x14, #0xb
0x108: cbnz x14, 0x118
0x10c: str x6, [x5, #8]
0x110: mov x14, #0x0
0x114: ret
0x118: mov x14, #0x1
0x11c: ret
       // ROUTINE make_room
       // the new limit, from what the reader has consumed, with acquire ordering
0x120: add x12, x16, #0xc0
0x124: ldar x14, [x12]
0x128: add x15, x14, #0x1f7, lsl #12
0x12c: ldr x13, [x16, #16]
0x130: sub x12, x13, x15
0x134: tbnz x12, #63, 0x21c
       // the ring is full
0x138: ldr x12, [x16, #48]
0x13c: cbnz x12, 0x200
0x140: mov x12, #0x777700000000
0x144: ldr x12, [x12, #8]
0x148: tbnz w12, #30, 0x200
0x14c: mov x15, #0x1
0x150: str x15, [x16, #200]
0x154: tbnz x17, #32, 0x1d8
0x158: mov x12, #0x777700000000
0x15c: ldr x12, [x12, #128]
0x160: cbnz x12, 0x1d8
       // futex(the word, FUTEX_WAIT, its value, a timespec)
0x164: ldr x15, [x16, #40]
0x168: add x15, x15, #0xc0
0x16c: sub sp, sp, #0x40
0x170: str x0, [sp]
0x174: str x1, [sp, #8]
0x178: str x2, [sp, #16]
0x17c: str x3, [sp, #24]
0x180: str x8, [sp, #32]
0x184: mov x0, x15
0x188: mov x1, #0x0
0x18c: mov x2, x14
0x190: mov x3, #0x0
0x194: mov x8, #0xe100
0x198: movk x8, #0x5f5, lsl #16
0x19c: stp x3, x8, [sp, #48]
0x1a0: add x3, sp, #0x30
0x1a4: mov x8, #0x62
0x1a8: str x8, [x16, #24]
0x1ac: svc #0x0
0x1b0: str xzr, [x16, #24]
0x1b4: mov x15, x0
0x1b8: ldp x14, x12, [sp, #48]
0x1bc: ldr x0, [sp]
0x1c0: ldr x1, [sp, #8]
0x1c4: ldr x2, [sp, #16]
0x1c8: ldr x3, [sp, #24]
0x1cc: ldr x8, [sp, #32]
0x1d0: add sp, sp, #0x40
0x1d4: b 0x1fc
       // without system calls, spin for about as long
0x1d8: mrs x13, cntvct_el0
0x1dc: yield
0x1e0: ldr x15, [x16, #192]
0x1e4: eor x12, x15, x14
0x1e8: cbnz x12, 0x1fc
0x1ec: mrs x15, cntvct_el0
0x1f0: sub x15, x15, x13
0x1f4: lsr x15, x15, #26
0x1f8: cbz x15, 0x1dc
0x1fc: b 0x120
       // count a loss, atomically, as threads without a ring share one block
0x200: add x12, x16, #0x40
0x204: ldaxr x15, [x12]
0x208: add x15, x15, #0x1
0x20c: stxr w14, x15, [x12]
0x210: cbnz x14, 0x204
0x214: mov x15, #0x1
0x218: ret
       // there is room
0x21c: str x15, [x16, #32]
0x220: ldp x15, x14, [x16, #64]
0x224: eor x12, x15, x14
0x228: cbz x12, 0x264
       // records have been lost since the last one: write a gap record
0x22c: str x15, [x16, #72]
0x230: add x14, x13, #0x18
0x234: ubfx x13, x13, #3, #18
0x238: add x13, x16, x13, lsl #3
0x23c: add x13, x13, #0x10, lsl #12
0x240: str x15, [x13, #16]
0x244: mov x15, #0xffff
0x248: movk x15, #0xffff, lsl #16
0x24c: movk x15, #0x3, lsl #32
0x250: mrs x12, cntvct_el0
0x254: stp x15, x12, [x13]
       // commit, with release ordering
0x258: str x14, [x16, #16]
0x25c: add x12, x16, #0x80
0x260: stlr x14, [x12]
0x264: mov x15, #0x0
0x268: ret
       // ROUTINE open_gate
0x26c: ldrb w14, [x16, #8]
0x270: add x13, x16, x14, lsl #3
       // a tail call from a trigger to a trigger opens nothing more
0x274: ldr x12, [x13, #256]
0x278: eor x12, x12, x15
0x27c: cbz x12, 0x290
       // one that does not fit in the table is inside others that keep the gate open
0x280: add x14, x14, #0x1
0x284: tbnz w14, #8, 0x290
0x288: str x15, [x13, #264]
0x28c: strb w14, [x16, #8]
0x290: ret
       // ROUTINE close_gate
0x294: ldrb w14, [x16, #8]
0x298: add x13, x16, x14, lsl #3
       // search from the latest: with coroutines, another may be the one that ends
0x29c: eor x12, x13, x16
0x2a0: cbz x12, 0x2c8
0x2a4: ldr x12, [x13, #256]
0x2a8: sub x13, x13, #0x8
0x2ac: eor x12, x12, x15
0x2b0: cbnz x12, 0x29c
       // the latest takes its place
0x2b4: add x15, x16, x14, lsl #3
0x2b8: ldr x15, [x15, #256]
0x2bc: str x15, [x13, #264]
0x2c0: sub x14, x14, #0x1
0x2c4: strb w14, [x16, #8]
0x2c8: ret
       // ROUTINE land
0x2cc: ldrb w14, [x16, #8]
0x2d0: add x13, x16, x14, lsl #3
0x2d4: cbz x14, 0x2f8
       // drop the latest if it is a little below: a longjmp to another stack ends none
0x2d8: ldr x13, [x13, #256]
0x2dc: sub x13, x15, x13
0x2e0: sub x13, x13, #0x1
0x2e4: lsr x13, x13, #23
0x2e8: cbnz x13, 0x2f8
0x2ec: sub x14, x14, #0x1
0x2f0: strb w14, [x16, #8]
0x2f4: b 0x2cc
0x2f8: ret
       // ROUTINE ask
       // the sleeps allowed when dropping: none if the last demand is still open
0x2fc: mov x11, #0x14
0x300: ldr x15, [x16, #136]
0x304: ldr x14, [x16, #208]
0x308: eor x12, x15, x14
0x30c: cbz x12, 0x314
0x310: mov x11, #0x0
0x314: add x15, x15, #0x1
0x318: add x12, x16, #0x88
0x31c: stlr x15, [x12]
       // wait for the answer
0x320: add x12, x16, #0xd0
0x324: ldar x14, [x12]
0x328: ldr x15, [x16, #136]
0x32c: eor x12, x15, x14
0x330: cbz x12, 0x3f8
0x334: mov x12, #0x777700000000
0x338: ldr x12, [x12, #8]
0x33c: tbnz w12, #30, 0x3f8
0x340: ldr x15, [x16, #48]
0x344: sub x11, x11, x15
0x348: tbnz x11, #63, 0x3f8
0x34c: tbnz x17, #32, 0x3d0
0x350: mov x12, #0x777700000000
0x354: ldr x12, [x12, #128]
0x358: cbnz x12, 0x3d0
       // futex(the word, FUTEX_WAIT, its value, a timespec)
0x35c: ldr x15, [x16, #40]
0x360: add x15, x15, #0xd0
0x364: sub sp, sp, #0x40
0x368: str x0, [sp]
0x36c: str x1, [sp, #8]
0x370: str x2, [sp, #16]
0x374: str x3, [sp, #24]
0x378: str x8, [sp, #32]
0x37c: mov x0, x15
0x380: mov x1, #0x0
0x384: mov x2, x14
0x388: mov x3, #0x0
0x38c: mov x8, #0xe100
0x390: movk x8, #0x5f5, lsl #16
0x394: stp x3, x8, [sp, #48]
0x398: add x3, sp, #0x30
0x39c: mov x8, #0x62
0x3a0: str x8, [x16, #24]
0x3a4: svc #0x0
0x3a8: str xzr, [x16, #24]
0x3ac: mov x15, x0
0x3b0: ldp x14, x12, [sp, #48]
0x3b4: ldr x0, [sp]
0x3b8: ldr x1, [sp, #8]
0x3bc: ldr x2, [sp, #16]
0x3c0: ldr x3, [sp, #24]
0x3c4: ldr x8, [sp, #32]
0x3c8: add sp, sp, #0x40
0x3cc: b 0x3f4
       // without system calls, spin for about as long
0x3d0: mrs x13, cntvct_el0
0x3d4: yield
0x3d8: ldr x15, [x16, #208]
0x3dc: eor x12, x15, x14
0x3e0: cbnz x12, 0x3f4
0x3e4: mrs x15, cntvct_el0
0x3e8: sub x15, x15, x13
0x3ec: lsr x15, x15, #26
0x3f0: cbz x15, 0x3d4
0x3f4: b 0x320
0x3f8: ret
       // ROUTINE set_epoch
0x3fc: lsr x15, x15, #21
0x400: ldr x14, [x16, #80]
0x404: eor x12, x15, x14
0x408: cbz x12, 0x4b0
       // a new step: have the answers expired?
0x40c: str x15, [x16, #80]
0x410: lsr x12, x12, #8
0x414: cbnz x12, 0x4a4
0x418: mov x12, #0x777700000000
0x41c: ldr x12, [x12, #8]
0x420: tbnz w12, #30, 0x4a4
0x424: tbnz x17, #32, 0x4a4
0x428: mov x12, #0x777700000000
0x42c: ldr x12, [x12, #128]
0x430: cbnz x12, 0x4a4
       // they have if faults are blocked. If the call fails, they seem so
0x434: sub sp, sp, #0x40
0x438: str x0, [sp]
0x43c: str x1, [sp, #8]
0x440: str x2, [sp, #16]
0x444: str x3, [sp, #24]
0x448: str x8, [sp, #32]
0x44c: mov x0, #0x0
0x450: mov x1, #0x0
0x454: mov x2, #0x440
0x458: mov x8, #0x0
0x45c: stp x2, x8, [sp, #48]
0x460: add x2, sp, #0x30
0x464: mov x3, #0x8
0x468: mov x8, #0x87
0x46c: str x8, [x16, #24]
0x470: svc #0x0
0x474: str xzr, [x16, #24]
0x478: mov x15, x0
0x47c: ldp x14, x12, [sp, #48]
0x480: ldr x0, [sp]
0x484: ldr x1, [sp, #8]
0x488: ldr x2, [sp, #16]
0x48c: ldr x3, [sp, #24]
0x490: ldr x8, [sp, #32]
0x494: add sp, sp, #0x40
0x498: mov x15, #0x440
0x49c: and x15, x15, x14
0x4a0: cbz x15, 0x4b0
0x4a4: ldr x15, [x16, #88]
0x4a8: add x15, x15, #0x1
0x4ac: str x15, [x16, #88]
       // the epoch is the sum of all that voids every answer
0x4b0: mov x14, #0x777700000000
0x4b4: ldr x15, [x16, #88]
0x4b8: ldr x12, [x14, #64]
0x4bc: add x15, x15, x12
0x4c0: ldr x12, [x14, #8]
0x4c4: add x15, x15, x12
0x4c8: str x15, [x16, #96]
0x4cc: ret
       // ROUTINE copy
0x4d0: mov x3, x30
0x4d4: mov x15, #0x0
       // for each page
0x4d8: eor x12, x15, x11
0x4dc: cbz x12, 0x570
0x4e0: add x14, x10, x15
0x4e4: bl 0x0
0x4e8: cbnz x14, 0x57c
       // the count at which this page, or the whole copy, ends
0x4ec: add x14, x10, x15
0x4f0: ubfx x14, x14, #0, #12
0x4f4: sub x2, x15, x14
0x4f8: add x2, x2, #0x1, lsl #12
0x4fc: sub x12, x2, x11
0x500: tbnz x12, #63, 0x508
0x504: mov x2, x11
       // for each whole word
0x508: sub x12, x2, x15
0x50c: lsr x12, x12, #3
0x510: cbz x12, 0x53c
0x514: add x12, x10, x15
0x518: ldr x14, [x12]
0x51c: add x12, x9, x15
0x520: str x14, [x12]
       // (word - 0x0101..) & !word & 0x8080.. is not zero if a byte of the word is
0x524: sub x12, x14, x8, lsr #7
0x528: bic x12, x12, x14
0x52c: and x12, x12, x8
0x530: cbnz x12, 0x53c
0x534: add x15, x15, #0x8
0x538: b 0x508
       // for each byte that is left
0x53c: eor x12, x15, x2
0x540: cbz x12, 0x4d8
0x544: add x12, x10, x15
0x548: ldrb w14, [x12]
0x54c: add x12, x9, x15
0x550: strb w14, [x12]
0x554: cbnz x14, 0x55c
0x558: cbnz x8, 0x564
0x55c: add x15, x15, #0x1
0x560: b 0x53c
       // how the copy ended
0x564: mov x14, #0x0
0x568: mov x30, x3
0x56c: ret
0x570: mov x14, #0x1
0x574: mov x30, x3
0x578: ret
0x57c: mov x14, #0x2
0x580: mov x30, x3
0x584: ret
       // ROUTINE refresh_comm
0x588: mov x12, #0x777700000000
0x58c: ldr x12, [x12, #8]
0x590: tbnz w12, #30, 0x5f4
0x594: tbnz x17, #32, 0x5f4
0x598: mov x12, #0x777700000000
0x59c: ldr x12, [x12, #128]
0x5a0: cbnz x12, 0x5f4
0x5a4: sub sp, sp, #0x40
0x5a8: str x0, [sp]
0x5ac: str x1, [sp, #8]
0x5b0: str x8, [sp, #16]
0x5b4: mov x0, #0x10
0x5b8: mov x1, #0x0
0x5bc: mov x8, #0x0
0x5c0: stp x1, x8, [sp, #48]
0x5c4: add x1, sp, #0x30
0x5c8: mov x8, #0xa7
0x5cc: str x8, [x16, #24]
0x5d0: svc #0x0
0x5d4: str xzr, [x16, #24]
0x5d8: mov x15, x0
0x5dc: ldp x14, x12, [sp, #48]
0x5e0: ldr x0, [sp]
0x5e4: ldr x1, [sp, #8]
0x5e8: ldr x8, [sp, #16]
0x5ec: add sp, sp, #0x40
0x5f0: stp x14, x12, [x16, #104]
0x5f4: ret
       // ROUTINE find_cpu
0x5f8: mov x15, #0x1
0x5fc: mov x12, #0x777700000000
0x600: ldr x12, [x12, #8]
0x604: tbnz w12, #30, 0x664
0x608: tbnz x17, #32, 0x664
0x60c: mov x12, #0x777700000000
0x610: ldr x12, [x12, #128]
0x614: cbnz x12, 0x664
0x618: sub sp, sp, #0x40
0x61c: str x0, [sp]
0x620: str x1, [sp, #8]
0x624: str x8, [sp, #16]
0x628: mov x0, #0x0
0x62c: mov x8, #0x0
0x630: stp x0, x8, [sp, #48]
0x634: add x0, sp, #0x30
0x638: mov x1, #0x0
0x63c: mov x8, #0xa8
0x640: str x8, [x16, #24]
0x644: svc #0x0
0x648: str xzr, [x16, #24]
0x64c: mov x15, x0
0x650: ldp x14, x12, [sp, #48]
0x654: ldr x0, [sp]
0x658: ldr x1, [sp, #8]
0x65c: ldr x8, [sp, #16]
0x660: add sp, sp, #0x40
0x664: ret
