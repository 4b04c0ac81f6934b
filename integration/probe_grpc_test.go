package integration

import (
	"context"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/testutil/rig"
)

// grpcVariable has the address at which the test binary is to run as a gRPC server.
const grpcVariable = "CONSISTENT_RING_GRPC"

// actAsGRPCServer runs grpc-go's own server in a process that startGRPC has started, and then does not return.
func actAsGRPCServer() {
	address := os.Getenv(grpcVariable)
	if address == "" {
		return
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, grpcService{address: address})
	go func() { log.Fatal(server.Serve(listener)) }()
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

// grpcService borrows the health service's messages, so that the tests need no generated code.
type grpcService struct {
	grpc_health_v1.UnimplementedHealthServer
	address string
}

type (
	grpcRequest = grpc_health_v1.HealthCheckRequest
	grpcReply   = grpc_health_v1.HealthCheckResponse
)

// Check takes as long as the request says, and names the backend in a header.
func (s grpcService) Check(ctx context.Context, request *grpcRequest) (*grpcReply, error) {
	work, _ := time.ParseDuration(request.GetService())
	time.Sleep(work)
	return &grpcReply{}, grpc.SetHeader(ctx, metadata.Pairs("backend", s.address))
}

// Watch sends one message at once, and a second after the time that the request says.
func (s grpcService) Watch(request *grpcRequest, stream grpc.ServerStreamingServer[grpcReply]) error {
	if err := stream.Send(&grpcReply{}); err != nil {
		return err
	}
	work, _ := time.ParseDuration(request.GetService())
	time.Sleep(work)
	return stream.Send(&grpcReply{})
}

// grpcSite is a Caddy before three gRPC servers, with a client.
type grpcSite struct {
	*proxy
	first *rig.Process
	calls grpc_health_v1.HealthClient
}

func startGRPC(t *testing.T) grpcSite {
	needApps(t)
	t.Parallel()
	self, err := os.Executable()
	must(t, err)
	var servers []*rig.Process
	a := []string{rig.FreeAddress(), rig.FreeAddress(), rig.FreeAddress()}
	for _, address := range a {
		cmd := exec.Command(self)
		cmd.Env = append(os.Environ(), grpcVariable+"="+address)
		servers = append(servers, runApp(t, cmd, address))
	}
	p := startProxy(t, oneLine("header X-Key", a, http2Backend.transport()))
	conn, err := grpc.NewClient("passthrough:///"+p.Site,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return grpcSite{p, servers[0], grpc_health_v1.NewHealthClient(conn)}
}

// contextOf returns the context for a call with a key. Its timeout ends a call that would hang for ever.
func (s grpcSite) contextOf(key string) context.Context {
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	s.t.Cleanup(cancel)
	return metadata.AppendToOutgoingContext(ctx, "x-key", key)
}

// call returns the backend that has answered, or what went wrong.
func (s grpcSite) call(key string, work time.Duration) string {
	var header metadata.MD
	if _, err := s.calls.Check(s.contextOf(key), &grpcRequest{Service: work.String()}, grpc.Header(&header)); err != nil {
		return err.Error()
	}
	return strings.Join(header["backend"], " ")
}

func (s grpcSite) placeCalls() (placed placement) {
	for i := range 60 {
		placed = append(placed, s.call(keyName(i), 0))
	}
	return placed
}

// openStream begins a stream, and returns a function that waits for its last message.
func (s grpcSite) openStream(key string, duration time.Duration) (finish func() error) {
	stream, err := s.calls.Watch(s.contextOf(key), &grpcRequest{Service: duration.String()})
	must(s.t, err)
	_, err = stream.Recv()
	must(s.t, err)
	return func() error {
		_, err := stream.Recv()
		return err
	}
}

// A gRPC server refuses the probe's method, which shows that it lives. The probe shares a connection with the calls.
func TestRealGRPCServerWithASlowCallIsNotEjected(t *testing.T) {
	s := startGRPC(t)
	before := s.placeCalls()
	key := before.keyOf(s.first.Address)
	finishStream := s.openStream(key, pastAnyVerdict)

	if served := s.call(key, pastAnyVerdict); served != s.first.Address {
		t.Errorf("the slow call got %s", served)
	}
	must(t, finishStream())
	s.wantEjected()
}

func TestRealFrozenGRPCServerLosesOnlyItsKeys(t *testing.T) {
	s := startGRPC(t)
	address := s.first.Address
	before := s.placeCalls()
	finishStream := s.openStream(before.keyOf(address), silenceDelay)

	thaw := freeze(t, s.first.PID())
	start := time.Now()
	hung := inBackground(func() string { return s.call(before.keyOf(address), 0) })
	s.awaitEjection(address, silent)
	logTime(t, start, "ejected")
	wantOnlyMoved(t, before, s.placeCalls(), address)

	thaw()
	start = time.Now()
	eventually(t, "all keys have returned", func() bool { return slices.Equal(before, s.placeCalls()) })
	logTime(t, start, "all keys returned")
	if served := hung(); served != address {
		t.Errorf("the call that was already sent got %s", served)
	}
	must(t, finishStream())
	s.wantEjected(address)
}
