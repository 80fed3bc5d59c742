# Runs bash on a terminal of the sandbox's own, of the size that the arguments give.
#   stdin   frames: "k" for keys or "w" for a size, a 16-bit length, and the bytes
#   stdout  what the terminal shows
use strict;
use POSIX;

my ($TIOCSPTLCK, $TIOCGPTN, $TIOCSWINSZ) = (0x40045431, 0x80045430, 0x5414);
sysopen(my $master, '/dev/ptmx', O_RDWR | O_NOCTTY) or die "cannot open a terminal: $!\r\n";
my $resize = sub { ioctl($master, $TIOCSWINSZ, my $size = pack('S4', @_, 0, 0)) };
my ($unlocked, $number) = (pack('i', 0)) x 2;
ioctl($master, $TIOCSPTLCK, $unlocked) && ioctl($master, $TIOCGPTN, $number) or die "$!\r\n";
$resize->(@ARGV);

my $shell = fork // die "$!\r\n";
if (!$shell) {
    setsid();
    open(STDIN, '+<', '/dev/pts/' . unpack('i', $number)) or die "$!\r\n";
    open(STDOUT, '>&', \*STDIN) && open(STDERR, '>&', \*STDIN) or die "$!\r\n";
    exec 'bash', '--norc' or die "cannot start bash: $!\n";
}
my $typist = fork // die "$!\r\n";
if (!$typist) {
    while (read(STDIN, my $head, 3) == 3) {
        my ($kind, $length) = unpack('an', $head);
        read(STDIN, my $bytes, $length);
        $kind eq 'w' ? $resize->(split / /, $bytes) : syswrite($master, $bytes);
    }
    kill HUP => $shell;
    exit;
}
$| = 1;
vec(my $wanted, fileno $master, 1) = 1;
# A job in the background may keep the terminal open after the shell has ended.
until (waitpid($shell, WNOHANG)) {
    select(my $ready = $wanted, undef, undef, 0.1) > 0 or next;
    print $_ if sysread($master, $_, 65536);
}
print $_ if select(my $ready = $wanted, undef, undef, 0) > 0 && sysread($master, $_, 65536);
kill KILL => $typist;
