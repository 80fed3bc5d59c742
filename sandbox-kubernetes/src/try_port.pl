# Prints each of these addresses that answers, or else "closed". `dns` stands for the pod's name
# servers. A plugin may need some seconds to learn of a new pod. A slow network must not pass for a
# closed one, so each is tried twice, past TCP's first retry.
use IO::Select;
use IO::Socket::IP;
open my $file, "<", "/etc/resolv.conf";
my @servers = map { /^nameserver\s+(\S+)/ ? "$1:53" : () } <$file>;
sub answers {
    my ($host, $port) = $_[0] =~ /(.*):(.*)/;
    my $socket = IO::Socket::IP->new(PeerHost => $host, PeerPort => $port, Proto => $_[1], Timeout => 1.2) or return;
    my $query = pack "n6 (C/a)6 n2", 1, 0x100, 1, 0, 0, 0, qw(kubernetes default svc cluster local), "", 1, 1;
    $_[1] eq "tcp" || $socket->send($query) && IO::Select->new($socket)->can_read(1.2) && sysread $socket, my $byte, 1;
}
for my $address (map { $_ eq "dns" ? @servers : $_ } @ARGV) {
    for my $protocol ("tcp", $address =~ /:53$/ ? "udp" : ()) {
        next if fork // die "cannot fork: $!";
        my $silences_to_go = 1;
        for (1 .. 20) {
            $silences_to_go = (grep { answers($address, $protocol) } 1, 2) ? 3 : $silences_to_go - 1 or exit;
            select undef, undef, undef, 0.25;
        }
        print "$address " and exit 1;
    }
}
my $statuses = 0;
$statuses |= $? while wait > 0;
die "the test of its network broke off\n" if $statuses & ~256;
print "closed" if !$statuses;
