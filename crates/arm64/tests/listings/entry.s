       // BODY
0x668: stp x16, x15, [sp, #16]
0x66c: stp x14, x13, [sp, #32]
0x670: stp x12, x30, [sp, #48]
       // find the block, and see that it is one
0x674: mrs x16, tpidr_el0
0x678: cbz x16, 0x720
0x67c: ldr x16, [x16, #8]
0x680: cbz x16, 0x720
0x684: ldr w15, [x16]
0x688: mov x14, #0x6163
0x68c: movk x14, #0x6c6c, lsl #16
0x690: eor x12, x15, x14
0x694: cbnz x12, 0x720
       // is there room?
0x698: ldr x13, [x16, #16]
0x69c: ldr x12, [x16, #32]
0x6a0: sub x12, x13, x12
0x6a4: lsr x12, x12, #63
0x6a8: cbz x12, 0x710
       // the time, the stack pointer and the site
0x6ac: ubfx x13, x13, #3, #18
0x6b0: add x13, x16, x13, lsl #3
0x6b4: add x13, x13, #0x10, lsl #12
0x6b8: mrs x15, cntvct_el0
0x6bc: add x14, sp, #0x50
0x6c0: stp x15, x14, [x13, #8]
0x6c4: str w17, [x13]
       // a read
0x6c8: str x0, [x13, #24]
       // a read
0x6cc: ldr x15, [sp, #8]
0x6d0: mov x30, x15
0x6d4: xpaclri
0x6d8: mov x15, x30
0x6dc: str xzr, [x13, #32]
0x6e0: str x15, [x13, #40]
       // the record's length
0x6e4: mov x15, #0x6
0x6e8: str w15, [x13, #4]
0x6ec: ldr x14, [x16, #16]
0x6f0: add x13, x14, x15, lsl #3
       // commit, with release ordering
0x6f4: str x13, [x16, #16]
0x6f8: add x12, x16, #0x80
0x6fc: stlr x13, [x12]
       // back to the thunk
0x700: ldp x16, x15, [sp, #16]
0x704: ldp x14, x13, [sp, #32]
0x708: ldp x12, x30, [sp, #48]
0x70c: ret
       // rare: the limit has been reached
0x710: bl 0x120
0x714: ldr x13, [x16, #16]
0x718: cbz x15, 0x6ac
0x71c: b 0x700
       // rare: the thread pointer leads to no block
0x720: mov x16, #0x777700000000
0x724: add x12, x16, #0x88
0x728: ldaxr x15, [x12]
0x72c: add x15, x15, #0x1
0x730: stxr w14, x15, [x12]
0x734: cbnz x14, 0x728
0x738: b 0x700
