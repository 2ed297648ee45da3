module stencil
contains
  subroutine relax(n, u, v)
    integer, intent(in) :: n
    real(8), intent(in) :: u(n, n)
    real(8), intent(inout) :: v(n, n)
    integer :: i, j
    do j = 2, n - 1  ! columns
      do i = 2, n - 1  ! rows
        v(i, j) = 0.25d0 * (u(i - 1, j) + u(i + 1, j) + u(i, j - 1) + u(i, j + 1))
      end do
    end do
  end subroutine

  subroutine damp(n, w, factor)
    integer, intent(in) :: n
    real(4), intent(inout) :: w(n)
    real(4), intent(in) :: factor
    w(:) = w(:) * factor  ! array
  end subroutine
end module

program heat
  use stencil
  character(16) :: word
  integer :: n, step
  real(8), allocatable :: u(:, :), v(:, :)
  real(4), allocatable :: w(:)
  call get_command_argument(1, word)
  read (word, *) n
  allocate (u(n, n), v(n, n), w(n))
  u = 1
  v = 0
  w = 1
  do step = 1, n  ! steps
    call relax(n, u, v)
    call damp(n, w, real(step))
  end do
  print *, v(2, 2), w(n) > 0
end program
