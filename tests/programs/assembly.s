# What compilers rarely write. Each function returns a value that a careless probe would change.
        .intel_syntax noprefix
        .text
.macro  function name
        .globl \name
        .type \name, @function
\name:
.endm
.macro  end name
        .size \name, . - \name
.endm

function carry_chain                    # the carry and zero flags live across blocks and round a loop
        mov     ecx, 100
        xor     eax, eax
        stc
1:      adc     rax, 1
        jmp     2f
2:      lea     rdx, [rdx + 1]
        loop    1b
        ret
end carry_chain

function red_zone                       # keeps values below the stack pointer while flags are live
        mov     qword ptr [rsp - 8], 5
        mov     qword ptr [rsp - 128], 6
        lea     rax, [rip + 1f]
        cmp     rax, rax
        jmp     rax
1:      jne     2f
        jc      2f
        mov     rax, [rsp - 8]
        add     rax, [rsp - 128]
2:      ret
end red_zone

function wrapping                       # a 32-bit counter that passes both zero and the sign bit
        pxor    xmm0, xmm0
        mov     rax, -50
1:      addsd   xmm0, xmm0
        inc     eax
        cmp     eax, 50
        jne     1b
        mov     eax, 0x80000031
2:      mulsd   xmm0, xmm0
        dec     eax
        cmp     eax, 0x7fffffcd
        jne     2b
        ret
end wrapping

function strings                        # stores 1000 bytes, and compares the first 11 of two buffers
        lea     rdi, [rip + buffer]
        mov     ecx, 125
        xor     eax, eax
        rep stosq
        lea     rsi, [rip + buffer]
        lea     rdi, [rsi + 500]
        mov     byte ptr [rdi + 10], 1
        mov     ecx, 400
        repe cmpsb
        mov     eax, ecx
        ret
end strings

function side_entry                     # jumps into the middle of another function's loop
        mov     eax, 7
        mov     ecx, 3
        jmp     .Linside
end side_entry

function host
        xor     eax, eax
        mov     ecx, 10
1:      addsd   xmm0, xmm0
.Linside:
        add     eax, 2
        sub     rcx, 1
        jnz     1b
        ret
end host

function with_data                      # cannot be copied, and jumps into one that could
        mov     eax, [rip + 1f]
        jmp     .Lafter_call
1:      .long   42
        .byte   0xe8, 0, 0, 0, 0, 1, 2, 3, 4, 5
end with_data

function entangled
        call    host
        nop
.Lafter_call:
        add     eax, 1
        add     eax, 1
        ret
end entangled

function masked                         # loads 3 of 4 doubles, and gathers 3
        vmovupd ymm1, [rip + mask]
        lea     rax, [rip + buffer]
        vmaskmovpd ymm0, ymm1, [rax]
        vpxor   xmm2, xmm2, xmm2
        vgatherdpd ymm0, [rax + xmm2 * 8], ymm1
        vzeroupper
        xor     eax, eax
        ret
end masked

function masked_512                     # 5 lanes of an add, 5 of an FMA, and 2 of a multiply
        mov     eax, 0xf1f
        kmovw   k1, eax
        vaddpd  zmm0{k1}, zmm0, zmm0
        vfmadd231pd zmm0{k1}, zmm0, zmm0
        mov     eax, 3
        kmovw   k1, eax
        vmulpd  zmm0{k1}, zmm0, zmm0
        vzeroupper
        ret
end masked_512

function main                           # calls each function that the first argument's letters name
        push    rbx
        mov     rbx, [rsi + 8]
1:      movzx   eax, byte ptr [rbx]
        test    eax, eax
        jz      2f
        lea     rdx, [rip + table]
        call    [rdx + rax * 8 - 8 * 'a']
        lea     rdi, [rip + format]
        mov     esi, eax
        xor     eax, eax
        call    printf@plt
        inc     rbx
        jmp     1b
2:      pop     rbx
        ret
end main

        .data
table:  .quad   carry_chain, red_zone, wrapping, strings, side_entry, host, with_data, entangled, masked, masked_512
mask:   .quad   -1, -1, 0, -1
format: .string "%d\n"
        .bss
buffer: .zero   1000
        .section .note.GNU-stack, "", @progbits
