       // BODY
0x668: stp x16, x15, [sp, #16]
0x66c: stp x14, x13, [sp, #32]
0x670: stp x12, x30, [sp, #48]
       // find the block, and see that it is one
0x674: mrs x16, tpidr_el0
0x678: cbz x16, 0x808
0x67c: ldr x16, [x16, #8]
0x680: cbz x16, 0x808
0x684: ldr w15, [x16]
0x688: mov x14, #0x6163
0x68c: movk x14, #0x6c6c, lsl #16
0x690: eor x12, x15, x14
0x694: cbnz x12, 0x808
       // claim the block, and save more registers there
0x698: add x12, x16, #0x38
0x69c: ldaxr x15, [x12]
0x6a0: stxr w14, x16, [x12]
0x6a4: cbnz x14, 0x69c
0x6a8: cbnz x15, 0x7f0
0x6ac: add x12, x16, #0x900
0x6b0: stp x2, x3, [x12, #16]
0x6b4: stp x4, x5, [x12, #32]
0x6b8: stp x6, x7, [x12, #48]
0x6bc: stp x8, x9, [x12, #64]
0x6c0: stp x10, x11, [x12, #80]
       // open a trigger
0x6c4: add x15, sp, #0x50
0x6c8: bl 0x26c
       // is there room?
0x6cc: ldr x13, [x16, #16]
0x6d0: ldr x12, [x16, #32]
0x6d4: sub x12, x13, x12
0x6d8: lsr x12, x12, #63
0x6dc: cbz x12, 0x7e0
       // the time, the stack pointer and the site
0x6e0: ubfx x13, x13, #3, #18
0x6e4: add x13, x16, x13, lsl #3
0x6e8: add x13, x13, #0x10, lsl #12
0x6ec: mrs x15, cntvct_el0
0x6f0: add x14, sp, #0x50
0x6f4: stp x15, x14, [x13, #8]
0x6f8: str w17, [x13]
0x6fc: mov x7, x13
0x700: bl 0x3fc
       // a read
0x704: mov x15, x0
0x708: str x15, [x13, #24]
0x70c: mov x11, #0x40
0x710: mov x10, x15
0x714: add x9, x13, #0x28
0x718: mov x8, #0x8080
0x71c: movk x8, #0x8080, lsl #16
0x720: movk x8, #0x8080, lsl #32
0x724: movk x8, #0x8080, lsl #48
0x728: bl 0x4d0
0x72c: add x14, x15, x14, lsl #32
0x730: str x14, [x13, #32]
0x734: add x15, x15, #0x7
0x738: lsr x15, x15, #3
0x73c: add x13, x13, x15, lsl #3
0x740: b 0x750
0x744: str xzr, [x13, #24]
0x748: mov x15, #0x300000000
0x74c: str x15, [x13, #32]
       // time the reads
0x750: mrs x15, cntvct_el0
0x754: ldr x14, [x7, #8]
0x758: sub x15, x15, x14
0x75c: lsr x14, x15, #15
0x760: cbnz x14, 0x78c
0x764: add x12, x16, #0xf, lsl #12
0x768: ldr x14, [x12, #1368]
0x76c: add x14, x14, x15
0x770: add x12, x16, #0xf, lsl #12
0x774: str x14, [x12, #1368]
0x778: add x12, x16, #0xf, lsl #12
0x77c: ldr x14, [x12, #1360]
0x780: add x14, x14, #0x1
0x784: add x12, x16, #0xf, lsl #12
0x788: str x14, [x12, #1360]
       // the record's length, which may have varied
0x78c: sub x15, x13, x7
0x790: add x15, x15, #0x28
0x794: lsr x15, x15, #3
0x798: str w15, [x7, #4]
0x79c: ldr x14, [x16, #16]
0x7a0: add x13, x14, x15, lsl #3
       // commit, with release ordering
0x7a4: str x13, [x16, #16]
0x7a8: add x12, x16, #0x80
0x7ac: stlr x13, [x12]
       // restore those registers, and release the block
0x7b0: add x12, x16, #0x900
0x7b4: ldp x2, x3, [x12, #16]
0x7b8: ldp x4, x5, [x12, #32]
0x7bc: ldp x6, x7, [x12, #48]
0x7c0: ldp x8, x9, [x12, #64]
0x7c4: ldp x10, x11, [x12, #80]
0x7c8: add x12, x16, #0x38
0x7cc: stlr xzr, [x12]
       // back to the thunk
0x7d0: ldp x16, x15, [sp, #16]
0x7d4: ldp x14, x13, [sp, #32]
0x7d8: ldp x12, x30, [sp, #48]
0x7dc: ret
       // rare: the limit has been reached
0x7e0: bl 0x120
0x7e4: ldr x13, [x16, #16]
0x7e8: cbz x15, 0x6e0
0x7ec: b 0x7b0
       // rare: another stub has the block
0x7f0: add x12, x16, #0x40
0x7f4: ldaxr x15, [x12]
0x7f8: add x15, x15, #0x1
0x7fc: stxr w14, x15, [x12]
0x800: cbnz x14, 0x7f4
0x804: b 0x7d0
       // rare: the thread pointer leads to no block
0x808: mov x16, #0x777700000000
0x80c: add x12, x16, #0x88
0x810: ldaxr x15, [x12]
0x814: add x15, x15, #0x1
0x818: stxr w14, x15, [x12]
0x81c: cbnz x14, 0x810
0x820: b 0x7d0
