// The transport: commands to Python, and its messages back. It reconnects by itself.

const RETRY_MS = 1000;

export function connect({ onOpen, onMessage, onClose }) {
  let socket;
  let sent = 0;

  function open() {
    socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}/hetq/socket`);
    socket.onopen = () => {
      sent = 0;
      onOpen();
    };
    socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      onMessage({ ...message, settled: message.answered === sent });
    };
    socket.onclose = () => {
      onClose();
      setTimeout(open, RETRY_MS);
    };
  }

  open();
  return (command) => {
    if (socket.readyState !== WebSocket.OPEN) return;
    sent += 1;
    socket.send(JSON.stringify(command));
  };
}
