# Listens on loopback, prints the port, and carries each connection over stdio. See relay.rs.
use strict;
use warnings;
use Errno qw(EAGAIN);
use Fcntl qw(F_SETFL O_NONBLOCK);
use Socket;

my ($MAX_CONNECTIONS, $CHUNK) = (16, 32768);
binmode $_ for \*STDIN, \*STDOUT;
($|, $SIG{PIPE}) = (1, 'IGNORE');
socket my $listener, AF_INET, SOCK_STREAM, 0 or die $!;
bind $listener, pack_sockaddr_in(0, INADDR_LOOPBACK) and listen $listener, 128 or die $!;
print pack 'n', (unpack_sockaddr_in(getsockname $listener))[0];

my ($newest, $in, %open) = (0, '');

sub hang_up {
    my $connection = delete $open{ +shift };
    print pack 'N N', $connection->{id}, 0 if $connection->{id};
}

while (1) {
    my ($readable, $writable) = ('', '');
    vec($readable, 0, 1) = 1;
    vec($readable, fileno $listener, 1) = 1 if keys(%open) < $MAX_CONNECTIONS;
    for my $fd (keys %open) {
        vec($readable, $fd, 1) = 1;
        vec($writable, $fd, 1) = 1 if $open{$fd}{out} ne '' || $open{$fd}{is_answered};
    }
    next if select($readable, $writable, undef, undef) <= 0;

    for my $fd (keys %open) {
        my $connection = $open{$fd};
        if (vec $writable, $fd, 1) {
            my $count = syswrite $connection->{socket}, $connection->{out};
            substr $connection->{out}, 0, $count // 0, '';
            my $is_over = defined $count ? $connection->{is_answered} && $connection->{out} eq '' : $! != EAGAIN;
            hang_up($fd), next if $is_over;
        }
        if (vec $readable, $fd, 1) {
            # It is numbered at its first bytes, so that the host sees the numbers in order.
            my $count = sysread $connection->{socket}, my ($data), $CHUNK;
            if    ($count)                         { print pack 'N N/a*', $connection->{id} ||= ++$newest, $data }
            elsif (defined $count || $! != EAGAIN) { hang_up($fd) }
        }
    }
    if (vec $readable, 0, 1) {
        sysread STDIN, $in, 4 * $CHUNK, length $in or exit;
        while (length $in >= 8 && length $in >= 8 + unpack 'x4 N', $in) {
            my ($id, $data) = unpack 'N N/a*', substr $in, 0, 8 + unpack('x4 N', $in), '';
            for my $connection (grep { $_->{id} == $id } values %open) {
                $connection->{out} .= $data;
                $connection->{is_answered} = $data eq '';
            }
        }
    }
    if (vec($readable, fileno $listener, 1) && accept my $socket, $listener) {
        binmode $socket;
        fcntl $socket, F_SETFL, O_NONBLOCK;
        $open{ fileno $socket } = { socket => $socket, id => 0, out => '', is_answered => 0 };
    }
}
