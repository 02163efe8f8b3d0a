    ; BODY
    push rax
    lahf
    seto al
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .3
    ; count, if the thread has a counter for this site
    mov edi, [rsp+0x28]
    cmp rdi, gs:[0x78]                           ; comm
    jb .0
    lock inc qword ptr gs:[0x40]                 ; lost
    jmp .1
.0:
    inc qword ptr gs:[rdi*8+0x219000]            ; ring
.1:
.2:
    ; back to the thunk, dropping what the probe pushed
    pop rdi
    pop rdx
    pop rax
    add al, 0x7f
    sahf
    pop rax
    ret 0x88
.3:
    ; rare: the program has taken GS
    mov rax, 0x777700000000
    lock inc qword ptr [rax+0x88]
    jmp .2
