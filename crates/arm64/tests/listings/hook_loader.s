       // BODY
0x668: stp x16, x15, [sp, #16]
0x66c: stp x14, x13, [sp, #32]
0x670: stp x12, x30, [sp, #48]
       // find the block, and see that it is one
0x674: mrs x16, tpidr_el0
0x678: cbz x16, 0x708
0x67c: ldr x16, [x16, #8]
0x680: cbz x16, 0x708
0x684: ldr w15, [x16]
0x688: mov x14, #0x6163
0x68c: movk x14, #0x6c6c, lsl #16
0x690: eor x12, x15, x14
0x694: cbnz x12, 0x708
       // claim the block, and save more registers there
0x698: add x12, x16, #0x38
0x69c: ldaxr x15, [x12]
0x6a0: stxr w14, x16, [x12]
0x6a4: cbnz x14, 0x69c
0x6a8: cbnz x15, 0x704
0x6ac: add x12, x16, #0x900
0x6b0: stp x2, x3, [x12, #16]
0x6b4: stp x4, x5, [x12, #32]
0x6b8: stp x6, x7, [x12, #48]
0x6bc: stp x8, x9, [x12, #64]
0x6c0: stp x10, x11, [x12, #80]
       // make a demand
0x6c4: mov x15, #0x7001
0x6c8: movk x15, #0x6361, lsl #16
0x6cc: str x15, [x16, #144]
0x6d0: bl 0x2fc
       // restore those registers, and release the block
0x6d4: add x12, x16, #0x900
0x6d8: ldp x2, x3, [x12, #16]
0x6dc: ldp x4, x5, [x12, #32]
0x6e0: ldp x6, x7, [x12, #48]
0x6e4: ldp x8, x9, [x12, #64]
0x6e8: ldp x10, x11, [x12, #80]
0x6ec: add x12, x16, #0x38
0x6f0: stlr xzr, [x12]
       // back to the thunk
0x6f4: ldp x16, x15, [sp, #16]
0x6f8: ldp x14, x13, [sp, #32]
0x6fc: ldp x12, x30, [sp, #48]
0x700: ret
       // rare: another stub has the block
0x704: b 0x6f4
       // rare: the thread pointer leads to no block
0x708: mov x16, #0x777700000000
0x70c: add x12, x16, #0x88
0x710: ldaxr x15, [x12]
0x714: add x15, x15, #0x1
0x718: stxr w14, x15, [x12]
0x71c: cbnz x14, 0x710
0x720: b 0x6f4
